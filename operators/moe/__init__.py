"""A mixture of experts, from grouped products.

`api` checks a call, and `layer` computes it and its gradients. That takes the order of the rows from `routing`, the
activation from `gate`, and the grouped products from `products`. `transformers_experts` offers it to transformers.
"""
