data { matrix[50000, 3] x; array[50000] int user, item, y; }
transformed data {
  array[50000] int user_of, item_of;
  for (i in 1:50000) {
    user_of[i] = user[i] + 1;
    item_of[i] = item[i] + 1;
  }
}
parameters {
  real a;
  vector[3] b;
  real<lower=0> sigma_user, sigma_item;
  vector<offset=0, multiplier=sigma_user>[2000] user_effects;
  vector<offset=0, multiplier=sigma_item>[300] item_effects;
}
model {
  a ~ normal(0, 2);
  b ~ std_normal();
  sigma_user ~ std_normal();
  sigma_item ~ std_normal();
  user_effects ~ normal(0, sigma_user);
  item_effects ~ normal(0, sigma_item);
  y ~ bernoulli_logit_glm(x, user_effects[user_of] + (a + item_effects)[item_of], b);
}
