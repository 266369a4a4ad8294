data {
  int N;
  vector[N] weight, diam1, diam2, canopy_height, total_height, density, group;
}
transformed data {
  vector[N] y = log(weight);
  matrix[N, 7] x = rep_matrix(1, N, 7);
  x[:, 2] = log(diam1);
  x[:, 3] = log(diam2);
  x[:, 4] = log(canopy_height);
  x[:, 5] = log(total_height);
  x[:, 6] = log(density);
  x[:, 7] = group;
}
parameters { vector[7] beta; real<lower=0> sigma; }
model { y ~ normal(x * beta, sigma); }
