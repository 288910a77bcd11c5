"""The ratio of two sides that were measured in pairs, with its noise."""

import math
import statistics

# Student's t for 95% on both sides, by degrees of freedom.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 11: 2.2, 19: 2.09}


def ratio_and_noise(ours, theirs):
    """The geometric mean of the pairs' ratios, and its 95% interval if there are several."""
    logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=False)]
    mean = statistics.mean(logs)
    if len(logs) < 2:
        return math.exp(mean), None
    t = _T[max(freedom for freedom in _T if freedom < len(logs))]
    margin = t * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin))
