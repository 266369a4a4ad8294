data { int T; vector[T] y; real sigma1; }
parameters {
  real mu;
  real<lower=0> alpha0;
  real<lower=0, upper=1> alpha1;
  real<lower=0, upper=1 - alpha1> beta1;
}
model {
  vector[T] variances;
  variances[1] = square(sigma1);
  for (t in 2:T)
    variances[t] = alpha0 + alpha1 * square(y[t - 1] - mu) + beta1 * variances[t - 1];
  y ~ normal(mu, sqrt(variances));
}
