from workbench.subject import Subject

__all__ = ["Subject"]
