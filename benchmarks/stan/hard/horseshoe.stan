data { matrix[60, 40] x; vector[60] y; }
parameters {
  real<lower=0> tau, sigma;
  vector<lower=0>[40] lambda;
  vector<offset=0, multiplier=tau * lambda>[40] b;
}
model {
  tau ~ cauchy(0, 0.1);
  sigma ~ normal(0, 2);
  lambda ~ cauchy(0, 1);
  b ~ normal(0, tau * lambda);
  y ~ normal(x * b, sigma);
}
