"""What reading a pickle may cost."""

from ckpttool import limits
from ckpttool.formats.bounds import Allowance, KeyCheck


class Budget:
    """For the pickles of one file. Limits that do not depend on a pickle's size count `times` over."""

    def __init__(self, times: int = 1) -> None:
        self.steps = Allowance(times * limits.PICKLE_STEPS, "steps to read")
        self.text = Allowance(times * limits.PICKLE_TEXT_BYTES, "bytes of text")
        self.key = KeyCheck()
        # A pickle holds a shared value once, so a few shared lists could unfold into billions of values.
        self.values = Allowance(limits.PICKLE_FREE_VALUES, "values once its shared ones are unfolded")
        self.nbytes = Allowance(limits.PICKLE_FREE_BYTES, "bytes once its shared values are unfolded")

    def credit(self, nbytes: int) -> None:
        """Allow for what a pickle of this size has just been found to hold."""
        self.values.limit = limits.PICKLE_FREE_VALUES + self.steps.spent
        self.nbytes.limit += limits.PICKLE_EXPANSION * nbytes
