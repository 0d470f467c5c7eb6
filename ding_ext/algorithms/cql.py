from ding_ext.algorithms.di_engine.cql import CQLPolicy as CQLPolicy  # FORWARD
