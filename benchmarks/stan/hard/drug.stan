data { matrix[12, 10] y; }
transformed data {
  row_vector[10] hours = [0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24];
  vector[120] log_y = to_vector(log(y));
}
parameters {
  real mu_ka, mu_clearance, mu_volume;
  real<lower=0> omega_ka, omega_clearance, omega_volume, sigma;
  vector<offset=mu_ka, multiplier=omega_ka>[12] log_ka;
  vector<offset=mu_clearance, multiplier=omega_clearance>[12] log_clearance;
  vector<offset=mu_volume, multiplier=omega_volume>[12] log_volume;
}
transformed parameters {
  vector[12] ka = exp(log_ka), clearance = exp(log_clearance), volume = exp(log_volume);
}
model {
  vector[12] ke = clearance ./ volume;
  matrix[12, 10] concentration = diag_pre_multiply(
    320 * ka ./ (volume .* (ka - ke)), exp(-ke * hours) - exp(-ka * hours));
  mu_ka ~ std_normal();
  mu_clearance ~ normal(log(3), 1);
  mu_volume ~ normal(log(30), 1);
  omega_ka ~ normal(0, 0.5);
  omega_clearance ~ normal(0, 0.5);
  omega_volume ~ normal(0, 0.5);
  sigma ~ normal(0, 0.5);
  log_ka ~ normal(mu_ka, omega_ka);
  log_clearance ~ normal(mu_clearance, omega_clearance);
  log_volume ~ normal(mu_volume, omega_volume);
  log_y ~ normal(to_vector(log(concentration)), sigma);
}
