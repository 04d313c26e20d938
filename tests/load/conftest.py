from tests.history.conftest import folder, place

__all__ = ["folder", "place"]
