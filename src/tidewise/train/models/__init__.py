"""The models. `recipes.py`, a level up, names them, so that each is imported only when it is trained."""
