functions {
  vector regularised(vector scales, real ceiling) {
    return ceiling * scales ./ sqrt(square(ceiling) + square(scales));
  }
}
data {
  int n, d;
  matrix[n, d] x;
  array[n] int y;
  real scale_icept, scale_global, slab_scale, slab_df;
}
parameters { real beta0; real<lower=0> tau, slab; vector<lower=0>[d] lambda; vector[d] b_noise; }
transformed parameters {
  vector[d] b = regularised(tau * lambda, slab_scale * sqrt(slab)) .* b_noise;
}
model {
  beta0 ~ normal(0, scale_icept);
  tau ~ cauchy(0, 2 * scale_global);
  slab ~ inv_gamma(slab_df / 2, slab_df / 2);
  lambda ~ cauchy(0, 1);
  b_noise ~ std_normal();
  y ~ bernoulli_logit_glm(x, beta0, b);
}
