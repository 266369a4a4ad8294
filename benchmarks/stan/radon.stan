data {
  int N; int J;
  array[N] int county_idx;
  vector[N] log_uppm, floor_measure, log_radon;
}
parameters {
  real mu_alpha;
  vector[2] beta;
  real<lower=0> sigma_alpha, sigma_y;
  vector[J] alpha;
}
model {
  mu_alpha ~ normal(0, 10);
  beta ~ normal(0, 10);
  sigma_alpha ~ std_normal();
  sigma_y ~ std_normal();
  alpha ~ normal(mu_alpha, sigma_alpha);
  log_radon ~ normal(alpha[county_idx] + beta[1] * log_uppm + beta[2] * floor_measure, sigma_y);
}
