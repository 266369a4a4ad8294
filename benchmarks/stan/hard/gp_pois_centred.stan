data { int N; array[N] real x; array[N] int k; }
parameters { real<lower=0> rho, alpha; vector[N] f; }
model {
  matrix[N, N] root = cholesky_decompose(add_diag(gp_exp_quad_cov(x, alpha, rho), 1e-10));
  rho ~ gamma(25, 4);
  alpha ~ normal(0, 2);
  f ~ multi_normal_cholesky(rep_vector(0, N), root);
  k ~ poisson_log(f);
}
