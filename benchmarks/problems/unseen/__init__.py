"""Families that test a finished design. Whoever designs an estimator should neither read nor run them before that."""
