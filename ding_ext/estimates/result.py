from ding_ext.estimates.results import Improvement as Result  # FORWARD

__all__ = ["Result"]
