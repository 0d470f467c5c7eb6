"""Logs with known truth, in families. A log is a function that makes its `Problem`.

By the names of its parameters, that function asks for a generator, `random`, and for the paths that it needs.
"""

from functools import partial

from problems import bandits, dead_time, first_pairs, public, small_tables
from problems.unseen import catalogue, continuous, sepsis, stock, subscribers


def named(*logs: object) -> dict:
    return {log.__name__.replace("_", "-"): log for log in logs}


#: The families that the estimates may be designed on.
DESIGN = {
    "few-features": named(bandits.offers, bandits.routes, bandits.banners),
    "many-features": named(bandits.noise_features, bandits.sparse_effects),
    "thinned": named(bandits.thinned_misses, bandits.thinned_strata),
    "drift": named(bandits.rollout, bandits.weekends, bandits.releases),
    "little-exploration": named(bandits.threshold, bandits.rare_tries, bandits.safe_region),
    "small-tables": named(small_tables.clinic, small_tables.tutoring, small_tables.machines, small_tables.placebo),
    "dead-time": named(dead_time.oven, dead_time.dryer, dead_time.mixer, dead_time.boiler),
    "neorl2": named(public.dmsd, public.safety_half_cheetah),
    "locomotion": {
        "hopper-mixed": partial(public.walking, "hopper", "mixed", 1),
        "hopper-medium": partial(public.walking, "hopper", "medium", 5),
        "halfcheetah-mixed": partial(public.walking, "halfcheetah", "mixed", 4),
    },
    "first-pairs": {
        "fares": partial(first_pairs.fares, 3000),
        "fares-small": partial(first_pairs.fares, 300),
        "pendulum-noisy": partial(first_pairs.pendulum, "noisy", 200),
        "pendulum-random": partial(first_pairs.pendulum, "random", 50),
        "cartpole-noisy": partial(first_pairs.cartpole, 0.7, 300),
        "cartpole-random": partial(first_pairs.cartpole, 1.0, 500),
        "heating": partial(first_pairs.buildings, 365, 350),
        "heating-small": partial(first_pairs.buildings, 60, 103),
    },
}
#: These are judged only once a design is fixed.
UNSEEN = {
    "continuous-bandits": named(continuous.doses, continuous.quotes),
    "catalogue": named(catalogue.shelf, catalogue.referrals),
    "icu-sepsis": {
        "sepsis-categories": partial(sepsis.sepsis, False, 2000, 0.0),
        "sepsis-numbers": partial(sepsis.sepsis, True, 1500, 0.1),
    },
    "stock": named(stock.pharmacy, stock.grocer),
    "subscribers": named(subscribers.adverts, subscribers.coupons),
}
