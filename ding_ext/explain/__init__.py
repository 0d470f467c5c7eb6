"""Why a policy acts as it does, and whether a later log is still like the one that trained it."""
