"""The one table that names methods. Nothing outside it branches on a method's name."""

from trainables.methods.base import Method

BARBERO_GOMEZ_2022 = "Barbero-Gómez, Gutiérrez and Hervás-Martínez 2022"
BECKHAM_PAL_2016 = "Beckham and Pal 2016"
LINK_MODELS = "Vargas, Gutiérrez and Hervás-Martínez 2020"
UNIMODAL_HEADS = "Beckham and Pal 2017"
UNIMODAL_LABELS = "Liu and others 2020"

# fmt: off
METHODS = {
    "nominal": Method(
        description="softmax with cross-entropy", source=BARBERO_GOMEZ_2022,
        loss="cross_entropy"),
    "qwk": Method(
        description="softmax with the logarithm of 1 - kappa", source=BARBERO_GOMEZ_2022,
        loss="log_kappa"),
    "clm": Method(
        description="cumulative link model: one latent value and ordered thresholds", source=BARBERO_GOMEZ_2022,
        head="cumulative_link", loss="cross_entropy"),
    "obd": Method(
        description="ordinal binary decomposition with error-correcting output codes", source=BARBERO_GOMEZ_2022,
        head="binary_decomposition", loss="squared_code_distance"),

    "fix_a": Method(
        description="squared error of the softmax's expected rank", source=BECKHAM_PAL_2016,
        loss="squared_error_of_mean", rule="rounded_mean"),
    "learn_a": Method(
        description="squared error of a hidden softmax times learnt anchors", source=BECKHAM_PAL_2016,
        head="learnt_anchors", loss="squared_error"),
    "learn_a_sigmoid": Method(
        description="the same, squashed to the range of the ranks", source=BECKHAM_PAL_2016,
        head="squashed_anchors", loss="squared_error"),
    "cheng": Method(
        description="a sigmoid for each cut, with binary cross-entropy", source=BECKHAM_PAL_2016,
        head="exceedances", loss="binary_cross_entropy", rule="first_below_half"),
    "qwk_cold": Method(
        description="softmax with 1 - kappa from the start", source=BECKHAM_PAL_2016,
        loss="kappa_ratio", rule="rounded_mean"),
    "qwk_warm": Method(
        description="cross-entropy first, then 1 - kappa", source=BECKHAM_PAL_2016,
        loss=("cross_entropy", "kappa_ratio"), rule="rounded_mean"),

    "regression": Method(
        description="one linear output with squared error",
        head="score", loss="squared_error"),
    "coral": Method(
        description="binary tasks that differ only in their bias", source="Cao, Mirjalili and Raschka 2020",
        head="coral", loss="binary_cross_entropy", rule="count_above_half"),
    "corn": Method(
        description="a chain of conditional binary tasks", source="Shi, Cao and Raschka 2023",
        head="conditional", loss="corn", rule="count_above_half"),
    "stick_breaking": Method(
        description="each class takes a share of the probability that is left", source=UNIMODAL_LABELS,
        head="stick_breaking", loss="cross_entropy"),
    "clm_probit": Method(
        description="clm with the probit link", source=LINK_MODELS,
        head="cumulative_link", loss="cross_entropy", defaults={"link": "probit"}),
    "clm_cloglog": Method(
        description="clm with the complementary log-log link", source=LINK_MODELS,
        head="cumulative_link", loss="cross_entropy", defaults={"link": "cloglog"}),
    "clm_qwk": Method(
        description="clm with 1 - kappa as its loss", source=LINK_MODELS,
        head="cumulative_link", loss="kappa_ratio"),
    "binomial": Method(
        description="a binomial distribution with a learnt temperature", source=UNIMODAL_HEADS,
        head="binomial", loss="cross_entropy"),
    "poisson": Method(
        description="a truncated Poisson distribution with a learnt temperature", source=UNIMODAL_HEADS,
        head="poisson", loss="cross_entropy"),
    "copoc": Method(
        description="a distribution of any shape that has one peak", source="Dey, Merugu and Kaveri 2023",
        head="copoc", loss="cross_entropy"),

    "emd": Method(
        description="squared earth mover's distance", source="Hou, Yu and Samaras 2016",
        loss="emd"),
    "cdw_ce": Method(
        description="each wrong class's probability costs more the farther it is", source="Polat and others 2022",
        loss="cdw_ce"),
    "mce": Method(
        description="squared error of the probabilities, averaged over classes", source="dlordinal 2.7",
        loss="mce"),
    "sord": Method(
        description="soft labels that fall exponentially with distance", source="Díaz and Marathe 2019",
        loss="sord"),
    "slace": Method(
        description="those labels, against probability accumulated by nearness", source="Nachmani and others 2025",
        loss="slace"),
    "soft_beta": Method(
        description="soft labels from beta distributions", source="Vargas and others 2022",
        loss="soft_beta"),
    "soft_binomial": Method(
        description="soft labels from binomial distributions", source=UNIMODAL_LABELS,
        loss="soft_binomial"),
    "soft_exponential": Method(
        description="soft labels from a power of the distance", source="Vargas and others 2023",
        loss="soft_exponential"),
    "soft_triangular": Method(
        description="soft labels that reach the neighbouring classes only", source="Vargas and others 2023",
        loss="soft_triangular"),
    "soft_geometric": Method(
        description="soft labels that fall geometrically", source="Haas and Hüllermeier 2023",
        loss="soft_geometric"),
    "soft_poisson": Method(
        description="soft labels from Poisson distributions", source=UNIMODAL_LABELS,
        loss="soft_poisson"),
}
# fmt: on
