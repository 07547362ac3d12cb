"""The double of ovstage, for machines that do not have the real one."""
