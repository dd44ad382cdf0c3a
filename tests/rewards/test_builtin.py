"""The rewards behind `builtin:NAME`."""

import pytest

from rlhf.rewards import builtin


def ignore(name, values):
    pass


def test_exact_match_compares_text_as_text():
    responses = [" 007\n", "7", "B", "b"]
    answers = ["007", "007", ["a", "b"], ["a", "b"]]
    assert builtin.exact_match(responses, answers, ignore) == [True, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("response", "answer", "is_right"),
    [
        (r"So $\boxed{0.5}$", r"\frac{1}{2}", True),
        (r"$\boxed{(x+1)^2}$", "x^2+2x+1", True),
        ("3", "4", False),
        (r"So \boxed{\$25}.", r"\$25", True),
        (r"So \boxed{18.9}.", r"\$18.90", True),
        (r"So \boxed{32348}.", r"\$32,\!348", True),
        (r"So \boxed{\$26}.", r"\$25", False),
        (r"So \boxed{18}.", "She has 9 * 2 = 18 of them.\n#### 18", True),
        (r"So \boxed{2}.", r"We get $x = 2$, and so $x^2 = \boxed{4}$.", False),
        (r"So \boxed{4}.", "There are 2 of them, and so the answer is: 4.", True),
        (r"So \boxed{0.00001}.", "1e-05", True),
        (r"So \boxed{1000}.", "1 000", True),
        (r"So \boxed{1200}.", "1\u00a0200", True),
        (r"So \boxed{7}.", "\uff17", True),
        (r"So \boxed{18}.", "18 dollars", True),
        (r"So \boxed{50\%}.", "50%", True),
        (r"So \boxed{2}.", "2**3", False),
        (r"So \boxed{x + 1}.", r"\(x+1\)", True),
        (r"So \boxed{4}.", ["3", "4"], True),
        (r"So \boxed{2}.", "\\begin{pmatrix}1\\\\\n2\\end{pmatrix}", False),
        (r"So $x = \boxed{4}$ or $x = \boxed{3}$.", "$3$, $4$", True),
        (r"So \boxed{3} or \boxed{4}.", "4", False),
        (r"So \boxed{3}. No, that is wrong: \boxed{4}.", "4", True),
        (r"So \boxed{4}. No, that is wrong: \boxed{3}.", "4", False),
    ],
)
def test_maths_is_compared_by_value(response, answer, is_right):
    assert builtin.BUILT_IN["math"]()([response], [answer], ignore) == [is_right]
