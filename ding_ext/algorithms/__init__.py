"""A file for each algorithm, and the registry that finds them. No other package names a policy class or type."""

#: Each is the name of a file here or in di_engine/. The command's help lists them without importing DI-engine.
BUILT_IN = (
    "bc",
    "td3_bc",
    "rebrac",
    "iql",
    "discrete_iql",
    "cql",
    "discrete_cql",
    "bcq",
    "edac",
    "dt",
    "flow_bc",
    "fql",
    "linear",
    "discrete_linear",
    "svg",
)
