data { int N; vector[N] height; vector[N] earn; }
parameters { vector[2] beta; real<lower=0> sigma; }
model { earn ~ normal(beta[1] + beta[2] * height, sigma); }
