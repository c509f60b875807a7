import numpy as np

from tidewise.recommend.history import COARSE_FEATURES, USER_FEATURES, History, Purchases


def test_each_user_sees_only_their_own_past_at_each_level():
    users, items, baskets, spend = np.array([[0, 0, 1, 3], [0, 0, 2, 5], [1, 2, 3, 8]]).T
    purchases = Purchases(users, items, baskets, np.array([1, 2, 2]), spend.astype(float))
    history = History.of(purchases, users=2, kinds=np.array([0, 0, 1]), categories=np.array([0, 0, 0]))

    def spend_per_basket(user):
        features = history.fine(user, np.arange(3), np.zeros(3, np.float32))
        return features[:, COARSE_FEATURES + USER_FEATURES + 1 :: 5].round(2).astype(float).round(2).tolist()

    assert spend_per_basket(0) == [[2.67, 2.67, 2.67], [0, 2.67, 2.67], [0, 0, 2.67]]
    assert spend_per_basket(1) == [[0, 0, 4], [0, 0, 4], [4, 4, 4]]
    assert spend_per_basket(2) == [[0, 0, 0]] * 3  # a stranger
