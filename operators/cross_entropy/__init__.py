"""A model's last linear layer and its cross entropy, without all the logits.

`api` checks a call, `custom_op` shows it to autograd and to compilers, and `chunks` computes it. That takes the terms
of each row's loss from `rows`, multiplies by `products`, turns logits into their `gradient`, and keeps the weight's
in a `carry`.
"""
