data { vector[500] y; }
parameters {
  real mu, h0;
  real<lower=0, upper=1> phi;
  real<lower=0> sigma;
  vector[500] h;
}
model {
  mu ~ normal(0, 5);
  phi ~ beta(20, 1.5);
  sigma ~ std_normal();
  h0 ~ normal(mu, 1);
  h ~ normal(mu * (1 - phi) + phi * append_row(h0, head(h, 499)), sigma);
  y ~ normal(0, exp(h / 2));
}
