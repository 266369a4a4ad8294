data { int n; vector[n] w, y; }
transformed data { vector[180] law = head(w, 180), deaths = head(y, 180); }
parameters {
  real<lower=0> sigma_season, sigma_level, sigma_y;
  real start, b;
  vector[11] first;
  vector[180] level_noise, season_noise;
}
transformed parameters {
  vector[180] level = start + sigma_level * cumulative_sum(level_noise);
  // A season differs from that of a year before by the difference of two successive steps.
  vector[180] season = sigma_season * (season_noise - append_row(0, head(season_noise, 179)));
  season[1:12] += append_row(-sum(first), first);
  for (year in 1:14) season[12 * year + 1:12 * year + 12] += segment(season, 12 * year - 11, 12);
}
model {
  sigma_season ~ normal(0, 0.1);
  sigma_level ~ normal(0, 0.1);
  sigma_y ~ normal(0, 0.1);
  start ~ normal(7.5, 1);
  b ~ std_normal();
  first ~ normal(0, 0.5);
  level_noise ~ std_normal();
  season_noise ~ std_normal();
  deaths ~ normal(level + season + b * law, sigma_y);
}
