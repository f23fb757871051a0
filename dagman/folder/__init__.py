"""The folder that a DAG's runs keep: its layout, its lock, and who may read it."""
