from pathlib import Path

import ordsweep
from analysis.studies.from_predictions.reading import study_of_predictions
from analysis.studies.options import ReportOptions
from orchestrator.models.description import ModelDescription
from tests.support import write_image


def test_an_evaluation_keeps_the_ratings_and_its_predictions_read_back_with_them(exported, no_page):
    low, middle, high = ModelDescription.read(exported).classes[:3]
    for name in "xyz":
        write_image(f"{name}.png")
    rows = [f"x,kim,{low}", f"x,lee,{middle}", f"y,lee,{high}", f"z,kim,{low}", f"z,lee,{low}"]
    Path("new.csv").write_text("\n".join(["image,reader,label", *rows]))

    report = ordsweep.evaluate(exported, "new.csv", rater_column="reader", margin={"qwk": 0.05})
    difference = report.tables["agreement"].set_index("measure").loc["difference"]
    assert (difference.images, difference.margin, difference.verdict) == (2, 0.05, "untested")
    assert "3 images had 5 ratings in all" in report.summary and "higher one in a tie (1 image)" in report.summary
    answers = study_of_predictions(report.folder / "predictions.csv", ReportOptions(per_image=True)).parts[0].load()
    assert answers.ratings.tolist() == [[0, 1], [-1, 2], [0, 0]] and answers.labels.tolist() == [1, 2, 0]
    assert answers.raters == ("rater 1", "rater 2") and answers.labels_are_median
