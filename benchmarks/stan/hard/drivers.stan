data { int n; vector[n] x, w, y; }
transformed data {
  matrix[n, 2] design = append_col(x, w);
  array[n] int month_of;
  for (t in 1:n) month_of[t] = (t - 1) % 12 + 1;
}
parameters {
  real<lower=0> sigma_month, sigma_level, sigma_y;
  vector[2] beta;
  vector<offset=0, multiplier=sigma_month>[12] month;
  real start;
  vector[n] level_noise;
}
transformed parameters { vector[n] level = start + sigma_level * cumulative_sum(level_noise); }
model {
  sigma_month ~ std_normal();
  sigma_level ~ std_normal();
  sigma_y ~ std_normal();
  beta ~ std_normal();
  month ~ normal(0, sigma_month);
  start ~ normal(7, 2);
  level_noise ~ std_normal();
  y ~ normal_id_glm(design, level + month[month_of], beta, sigma_y);
}
