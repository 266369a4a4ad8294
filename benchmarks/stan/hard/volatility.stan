data { vector[500] y; }
parameters {
  real mu, h0;
  real<lower=0, upper=1> phi;
  real<lower=0> sigma;
  vector[500] h_noise;
}
transformed parameters {
  vector[500] h = sigma * h_noise;
  h[1] += phi * (h0 - mu);
  for (t in 2:500) h[t] += phi * h[t - 1];
  h += mu;
}
model {
  mu ~ normal(0, 5);
  phi ~ beta(20, 1.5);
  sigma ~ std_normal();
  h0 ~ normal(mu, 1);
  h_noise ~ std_normal();
  y ~ normal(0, exp(h / 2));
}
