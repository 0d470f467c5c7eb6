from ding_ext.training.traversal import find, modules_of, named_parameters  # FORWARD

__all__ = ["find", "modules_of", "named_parameters"]
