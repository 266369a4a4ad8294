data { int n; vector[n] w, y; }
transformed data { vector[180] law = head(w, 180), deaths = head(y, 180); }
parameters {
  real<lower=0> sigma_season, sigma_level, sigma_y;
  real start, b;
  vector[11] first;
  vector[180] level, season;
}
model {
  vector[192] totals = cumulative_sum(append_row(0, append_row(first, season)));
  sigma_season ~ normal(0, 0.1);
  sigma_level ~ normal(0, 0.1);
  sigma_y ~ normal(0, 0.1);
  start ~ normal(7.5, 1);
  b ~ std_normal();
  first ~ normal(0, 0.5);
  level ~ normal(append_row(start, head(level, 179)), sigma_level);
  tail(totals, 180) ~ normal(head(totals, 180), sigma_season);
  deaths ~ normal(level + season + b * law, sigma_y);
}
