"""95% intervals for scores of 0 or 1. They keep a width when every document agrees, as the jackknife's do not."""

import math

Z = 1.959963984540054  # the normal distribution's 97.5th percentile


def wilson(share: float, count: float) -> list[float]:
    """Wilson's score interval for a share of `count` documents."""

    def lower(share: float) -> float:
        reach = Z * math.sqrt(share * (1 - share) * count + Z**2 / 4)
        return count * share**2 / (share * count + Z**2 / 2 + reach)  # the form that is exactly 0 for a share of 0

    return [lower(share), 1 - lower(1 - share)]


def tango(won: float, lost: float, count: float) -> list[float]:
    """Tango's score interval for a paired difference, from the shares of documents that only one of two arms got."""
    from scipy.optimize import brentq  # slow to import

    def lower(won: float, lost: float) -> float:
        def excess(difference: float) -> float:
            """Above 0 if the score test rejects `difference` as too low."""
            middle = (2 - won + lost) * difference - won - lost
            likeliest_lost = (math.sqrt(max(0, middle**2 + 8 * lost * difference * (1 - difference))) - middle) / 4
            variance = max(0, 2 * likeliest_lost + difference * (1 - difference)) / count
            return won - lost - difference - Z * math.sqrt(variance)

        below_estimate = won - lost - 1e-9  # at the estimate itself, the variance may be 0
        return float(brentq(excess, -1, below_estimate)) if below_estimate > -1 else -1.0

    return [lower(won, lost), -lower(lost, won)]
