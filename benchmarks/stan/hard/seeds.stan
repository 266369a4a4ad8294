data { int I; array[I] int n, N; vector[I] x1, x2; }
transformed data {
  matrix[I, 4] design = append_col(append_col(rep_vector(1, I), x1), append_col(x2, x1 .* x2));
}
parameters { vector[4] alpha; real<lower=0> sigma; vector<offset=0, multiplier=sigma>[I] b; }
model {
  alpha ~ std_normal();
  sigma ~ cauchy(0, 1);
  b ~ normal(0, sigma);
  n ~ binomial_logit(N, design * alpha + b);
}
