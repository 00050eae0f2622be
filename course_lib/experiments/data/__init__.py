"""What is trained: the data, the models, and workloads that pair them."""
