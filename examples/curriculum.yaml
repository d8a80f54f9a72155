# Rows reach the optimizer in ascending order of a column; here, one category after another.
# With your own data, name a column such as difficulty: --order by:difficulty
data:
  sources: tickets.csv
  order: by:category
# A constant rate gives the last rows as much say as the first.
optimizer: {schedule: constant_with_warmup}
training: {epochs: 1}
