"""The launch cache of `enable` in C++, since a kernel in Python costs a model 10 to 20 us for each product."""
