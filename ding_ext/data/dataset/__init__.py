"""The dataset that users hold, its views and its scaling."""
