data { int N; int J; array[N] int county_idx; vector[N] floor_measure, log_radon; }
parameters {
  real mu_a, mu_b;
  real<lower=0> sigma_a, sigma_b, sigma_y;
  vector<offset=mu_a, multiplier=sigma_a>[J] a;
  vector<offset=mu_b, multiplier=sigma_b>[J] b;
}
model {
  mu_a ~ normal(0, 10);
  mu_b ~ normal(0, 10);
  sigma_a ~ std_normal();
  sigma_b ~ std_normal();
  sigma_y ~ std_normal();
  a ~ normal(mu_a, sigma_a);
  b ~ normal(mu_b, sigma_b);
  log_radon ~ normal(a[county_idx] + b[county_idx] .* floor_measure, sigma_y);
}
