data { int N; int n_groups; int n_scenarios; array[N] int group_id, scenario_id; vector[N] y; }
parameters {
  real mu_a, mu_b;
  real<lower=0, upper=100> sigma_a, sigma_b, sigma_y;
  vector<offset=mu_a, multiplier=sigma_a>[n_groups] a;
  vector<offset=mu_b, multiplier=sigma_b>[n_scenarios] b;
}
model {
  mu_a ~ normal(0, 10);
  mu_b ~ normal(0, 10);
  a ~ normal(mu_a, sigma_a);
  b ~ normal(mu_b, sigma_b);
  y ~ normal(a[group_id] + b[scenario_id], sigma_y);
}
