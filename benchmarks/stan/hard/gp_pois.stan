data { int N; array[N] real x; array[N] int k; }
parameters { real<lower=0> rho, alpha; vector[N] f_noise; }
transformed parameters {
  vector[N] f = cholesky_decompose(add_diag(gp_exp_quad_cov(x, alpha, rho), 1e-10)) * f_noise;
}
model {
  rho ~ gamma(25, 4);
  alpha ~ normal(0, 2);
  f_noise ~ std_normal();
  k ~ poisson_log(f);
}
