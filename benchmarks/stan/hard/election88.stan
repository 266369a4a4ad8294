data {
  int N, n_age, n_edu, n_age_edu, n_state, n_region_full;
  array[N] int age, edu, age_edu, state, region_full, y;
  vector[N] black, female, v_prev_full;
}
transformed data {
  matrix[N, 5] design = append_col(
    append_col(rep_vector(1, N), append_col(black, female)),
    append_col(v_prev_full, black .* female));
}
parameters {
  vector[5] beta;
  real<lower=0, upper=100> sigma_age, sigma_edu, sigma_age_edu, sigma_state, sigma_region_full;
  vector<offset=0, multiplier=sigma_age>[n_age] age_effects;
  vector<offset=0, multiplier=sigma_edu>[n_edu] edu_effects;
  vector<offset=0, multiplier=sigma_age_edu>[n_age_edu] age_edu_effects;
  vector<offset=0, multiplier=sigma_state>[n_state] state_effects;
  vector<offset=0, multiplier=sigma_region_full>[n_region_full] region_full_effects;
}
model {
  vector[N] effects = age_effects[age] + edu_effects[edu] + age_edu_effects[age_edu]
    + state_effects[state] + region_full_effects[region_full];
  beta ~ normal(0, 100);
  age_effects ~ normal(0, sigma_age);
  edu_effects ~ normal(0, sigma_edu);
  age_edu_effects ~ normal(0, sigma_age_edu);
  state_effects ~ normal(0, sigma_state);
  region_full_effects ~ normal(0, sigma_region_full);
  y ~ bernoulli_logit_glm(design, effects, beta);
}
