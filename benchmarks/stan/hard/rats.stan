data { int N; int Npts; array[Npts] int rat; vector[Npts] x, y; real xbar; }
transformed data { vector[Npts] age = x - xbar; }
parameters {
  real mu_a, mu_b;
  real<lower=0> sigma_a, sigma_b, sigma_y;
  vector<offset=mu_a, multiplier=sigma_a>[N] a;
  vector<offset=mu_b, multiplier=sigma_b>[N] b;
}
model {
  mu_a ~ normal(0, 100);
  mu_b ~ normal(0, 100);
  a ~ normal(mu_a, sigma_a);
  b ~ normal(mu_b, sigma_b);
  y ~ normal(a[rat] + b[rat] .* age, sigma_y);
}
