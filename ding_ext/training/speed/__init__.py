"""Speeds up one policy object, with the same mathematics and the same state_dict.

Everything here is in place during an update or an evaluation, and gone afterwards.
"""
