"""A mixture of experts, and the grouped products that it runs on."""
