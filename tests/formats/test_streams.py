"""What a control stream means. Right values are closed forms, or follow from NONMEM 7.5's help."""

import contextlib
import math
import random
import warnings

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import pyro_localw2 as lw

pytest.importorskip("pharmpy", reason="the nonmem extra is not installed")

BOLUS = "1,0,100,0\n1,1,0,5\n1,2,0,5"
LEFT = np.array([100 * math.exp(-0.5), 100 * math.exp(-1)])
VALUES = "$THETA 0.5\n$SIGMA 1\n"
PLAIN = "$SUBROUTINES ADVAN1\n$PK\n{}\nK=THETA(1)\n$ERROR\nY=F+EPS(1)\n" + VALUES
CLOCK = "$PRED\nY=2*THETA(1)*TIME+EPS(1)\n" + VALUES
CHAIN = "$PK\nK=THETA(1)\n$DES\nDADT(1)=-K*A(1)\nDADT(2)=K*A(1)\n$ERROR\nY={}+EPS(1)\n" + VALUES
POOL = "$SUBROUTINES ADVAN6\n$MODEL COMP=(POOL) {}\n$PK\nK=THETA(1)\n{}\n$DES\nDADT(1)=10-K*A(1)\n"
POOL += "$ERROR\nY=F+EPS(1)\n" + VALUES


@pytest.fixture
def read(tmp_path):
    def read(body, rows=BOLUS, items="ID TIME AMT DV", options=""):
        (tmp_path / "d.csv").write_text(rows + "\n")
        (tmp_path / "r.mod").write_text(f"$PROB t\n$INPUT {items}\n$DATA d.csv {options}\n{body}")
        return lw.formats.read_nonmem(tmp_path / "r.mod")

    return read


def predicted(study, **values):
    model, data = study
    return model.predict(data, **values).mean.expand(data.mask.shape)[data.mask].numpy()


def observed_sites(study, **values):
    model, data = study
    values = {name: torch.as_tensor(x, dtype=torch.float64) for name, x in values.items()}
    nodes = pyro.poutine.trace(pyro.condition(model, values)).get_trace(data).nodes
    return {name: site for name, site in nodes.items() if name.startswith("Y")}


def log_likelihood(study, **values):
    return sum(x["fn"].log_prob(x["value"]) for x in observed_sites(study, **values).values())


@pytest.mark.parametrize(
    ("item", "first", "second"),
    [
        ("DATE", "3.4.2021", "3.5.2021"),
        ("DATE", "3.04", "3.05"),
        ("DATE", "3-4-21", "3/5/21"),
        ("DATE", "3-4", "3-5"),
        ("DATE", "-1", "0"),
        ("DAT1", "29-2-2020", "1-3-2020"),
        ("DAT2", "1999-12-31", "00/01/01"),
        ("DAT3", "21/31/1", "21/1/2"),
    ],
)
def test_dates_have_the_order_of_their_item(read, item, first, second):
    study = read(CLOCK, f"1,{first},8:00,1\n1,{second},9.5,1", f"ID {item}=DROP TIME DV")
    assert_allclose(predicted(study), [0, 25.5])


@pytest.mark.parametrize(
    "rows",
    [
        '"ID","TIME","DV"\n"1","0.5","17.3"\n"1","2","9"',
        'ID,TIME,DV\n1,"0,5","17,3"\n1,2,9',
        "ID;TIME;DV\n1;0.5;17.3\n1;2;9",
        "ID;TIME;DV\n1;0,5;17,3\n1;2;9\n;;",
        "ID\tTIME\tDV\n1\t0,5\t17,3\n1\t2\t9",
        "ID TIME DV\n  1 0,5  17,3\n  1   2     9",
        "ID TIME DV\n1 \t0.5, 17.3\r\n1,2 9",
    ],
)
def test_data_as_people_save_it(read, rows):
    data = read(CLOCK, rows, "ID TIME DV", "IGNORE=@")[1]
    assert (data.times.tolist(), data.values.flatten().tolist()) == ([0.5, 2], [17.3, 9])


def test_doubtful_data_is_named(read):
    with pytest.raises(ValueError, match=r"line 2: .* decimal commas"):
        read(CLOCK, "1,1,9\n1,2,17,3", "ID TIME DV")
    with pytest.raises(ValueError, match="'17,3' in DV has a decimal comma"):
        read(CLOCK, "1;0.5;17,3", "ID TIME DV")
    with pytest.raises(ValueError, match="'13/1/21' in DATE is no date in the order m-d-y"):
        read(CLOCK, "1,13/1/21,1,1", "ID DATE=DROP TIME DV")
    with pytest.warns(UserWarning, match=r"header has DV where \$INPUT has TIME"):
        read(CLOCK, "ID,DV,TIME\n1,1,2", "ID TIME DV", "IGNORE=@")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [24, 48, 99]),
        ("RECORDS=1", [24]),
        ("RECS=ID", [24, 48]),
        ("TRANSLATE=(TIME/24) MISDAT=99", [1, 2, 0]),
    ],
)
def test_the_options_of_data(read, options, expected):
    rows = "1,24,1,0\n1,48,1,0\n1,50,1,100\n2,99,1,0"
    assert_allclose(predicted(read(CLOCK, rows, "ID TIME DV MDV", options)), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (PLAIN.format("A_INITIAL(1)=10"), 1.1 * LEFT),
        (PLAIN.format("") + "$WARNINGS NONE\n$NONPARAMETRIC UNCONDITIONAL", LEFT),
        (PLAIN.format('"FIRST\n" USE PRDIMS\n" IMAX=100000\nWRITE (50,*) ID'), LEFT),
        (PLAIN.format("include c:\\nm\\nonmem_reserved_general\nMUFIRSTREC=1"), LEFT),
        (PLAIN.format("IF (AMT.GT.0) S1=THETA(1)"), 2 * LEFT),
        (PLAIN.format("(ONCE PER IR)\nS1=1+TIME+AMT"), LEFT / 101),
        (PLAIN.format("S1=MAX(1,2,4)*MIN(3,2,1)*SIGMA(1)"), LEFT / 4),
        (PLAIN.format("S1=1\nI=1\nDO WHILE (I<=TIME+1)\nS1=S1*I\nI=I+1\nENDDO"), LEFT / [2, 6]),
        (
            PLAIN.format("").replace("(1)\n$E", "(1)*(1+MPAST(1))\nMTIME(1)=1.5\n$E"),
            LEFT * [1, 0.7788],
        ),
        (
            '$SUBS ADVAN6 TOL 9\n$MODEL COMP=(GUT) COMP=("CENTRAL")\n' + CHAIN.format("F"),
            100 - LEFT,
        ),
        (
            "$SUBS ADVAN=13 TOL9\n$MODEL NCOMP=2 COMP COMP=(B,DEFOBS)\n" + CHAIN.format("F"),
            100 - LEFT,
        ),
        ("$SUBS ADVAN6 TOL=9 DP\n$MODEL COMP COMP\n" + CHAIN.format("A(2)"), 100 - LEFT),
        ("$SUBS ADVAN6\n$MODEL COMP=(GUT)\nCOMP= ; second\n" + CHAIN.format("A(GUT)"), LEFT),
        (POOL.format("I_SS=1", ""), 20 + LEFT),
        (POOL.format("", "I_SS=1"), 20 + LEFT),
    ],
    ids=lambda _: "",
)
def test_kinetics(read, body, expected):
    assert_allclose(predicted(read(body)), expected, 1e-4)


def test_unfinished_code_is_named(read):
    with pytest.raises(ValueError, match=r"MPAST\(2\) needs MTIME\(2\)"):
        read(PLAIN.format("MTIME(1)=1\nS1=1+MPAST(2)"))
    with pytest.raises(ValueError, match="Close each IF"):
        read(PLAIN.format("IF (TIME.GT.1) THEN"))


def test_an_additional_dose_comes_before_a_sample_at_its_time(read):
    rows = "1,0.1,0,5,0,0\n1,0.1,1,0,2,0.2\n1,0.3,0,5,0,0\n1,0.5,0,5,0,0"
    study = read(PLAIN.format(""), rows, "ID TIME AMT DV ADDL II")
    assert_allclose(predicted(study, THETA_1=0.0), [0, 2, 3])


def test_a_steady_state_without_a_dose_is_the_endogenous_one(read):
    rows = "1,0,0,0,1,0,0\n1,1,0,0,0,0,5\n1,2,0,0,0,0,5"
    assert_allclose(
        predicted(read(POOL.format("", ""), rows, "ID TIME AMT RATE SS II DV")), 20, 1e-5
    )


@pytest.mark.parametrize(
    ("before", "code", "expected"),
    [
        ("$ABBR COMRES=1", "IF (TIME.EQ.1) COM(1)=5*EXP(ETA(1))\nZ=COM(1)", [5, 5, 5]),
        ("", "IF (TIME.EQ.1) Z=5*EXP(ETA(1))", [5, 0, 0]),
        ("", "IF (TIME.NE.2) THEN\nZ=TIME*EXP(ETA(1))\nELSE\nZ=Z\nENDIF", [1, 1, 3]),
        ("$ABBR REPLACE THETA(TIME_Z)=THETA(3 TO 1)", "Z=THETA(TIME_Z)", [30, 20, 10]),
        ("$ABBR REPLACE THETA(TIME)=THETA(0,2:3)", "Z=THETA(TIME)", [0, 20, 30]),
        ("$ABBR REPLACE THETA(A,B)=THETA(3,1) REPLACE PI='1+2'", "Z=THETA(A)*PI", [32] * 3),
        ("$ABBR PROTECT", "Z=SQRT(2-TIME)", [1, 0, 0]),
        ("$ABBR DECLARE INTEGER I, X(3)", "I=2.5\nX(I)=7\nZ=X(2)+I", [9] * 3),
        ("$ABBR DECLARE INTEGER I, INTEGER J", "I=-2.5\nJ=-TIME/2\nZ=I+J", [-2, -3, -3]),
        ("$THETA ONE=(0,1) NAMES(U,V) (2)x2", "Z=THETA(ONE)+10*THETA( V )", [21] * 3),
        ("$THETA (0,,8)", "Z=THETA(1)", [4] * 3),
        ("$OMEGA BLOCK(2) EA=2 EB=.1 3", "Z=OMEGA(2)+ETA(EB)+OMEGA(1,3)", [3] * 3),
        ("$OMEGA BLOCK(2) NAMES(P,Q) VALUES(2,1)", "Z=OMEGA(2,1)+ETA(Q)", [1] * 3),
        ("$OMEGA (2,3)x2 (4 UNINT)", "Z=OMEGA(4)*OMEGA(5)", [12] * 3),
        ("$OMEGA BLOCK(2) 0.333 0.667 1.33", "Z=INT(100*OMEGA(2))", [133] * 3),
    ],
    ids=lambda _: "",
)
@pytest.mark.filterwarnings("ignore")
def test_code(read, before, code, expected):
    body = f"{before}\n$PRED\n{code}\nY=Z+EPS(1)\n$THETA 10 20 30\n$OMEGA 1\n$SIGMA 1"
    assert_allclose(predicted(read(body, "1,1,1\n1,2,1\n1,3,1", "ID TIME DV")), expected)


def test_interaction_is_missed_only_where_there_is_an_eps(read):
    rest = "\n$THETA 0.5\n$OMEGA 1\n$ESTIMATION METHOD=1 LAPLACE\n"
    with pytest.warns(UserWarning, match="no INTERACTION"):
        read("$PRED\nY=THETA(1)*EXP(ETA(1)+EPS(1))" + rest + "$SIGMA 1")
    with warnings.catch_warnings(action="error"):
        read("$PRED\nF_FLAG=1\nY=EXP(-THETA(1)*EXP(ETA(1)))" + rest)


def test_the_errors_of_a_single_subject_are_its_etas(read):
    model, data = read("$PRED\nY=THETA(1)*X+ETA(1)\n$THETA 2\n$OMEGA 9", "1,1\n4,2", "X DV")
    noise = model.predict(data)
    assert (model.etas, noise.mean.flatten().tolist(), noise.scale.max()) == ([], [2, 8], 3)


def test_a_simulation_without_observations_is_a_design(read):
    model, data = read(
        PLAIN.format("") + "$SIM (1)", "1,0,100,.,1\n1,1,0,.,2\n1,2,0,.,2", "ID TIME AMT DV EVID"
    )
    assert data.values is None
    assert_allclose(model.predict(data).mean.flatten(), LEFT, 1e-5)


def test_include_keeps_to_the_project(read, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/scale.inc").write_text("S1=2")
    (tmp_path / "wrong.inc").write_text("\nS1=UNSET")
    (tmp_path / "loop.inc").write_text("INCLUDE loop.inc")
    (tmp_path / "link.inc").symlink_to(tmp_path.parent)
    assert_allclose(predicted(read(PLAIN.format("INCLUDE parts\\scale.inc"))), LEFT / 2, 1e-5)
    problems = {"wrong": "line 2 of wrong.inc: UNSET", "loop": "includes itself", "no": "no file"}
    for name, problem in (problems | {"../other": "lies outside", "link": "lies outside"}).items():
        with pytest.raises(ValueError, match=problem):
            read(PLAIN.format(f"$INCLUDE {name}.inc"))


def test_counts_have_their_likelihood_and_can_be_simulated(read):
    body = "$PRED\nL=THETA(1)*EXP(ETA(1))\nY=2*(L-DV*LOG(L)+GAMLN(DV+1))\n$THETA (0,3)\n$OMEGA .1\n"
    study = read(body + "$EST LAPLACE -2LL", "1,0\n1,4\n2,7", "ID DV")
    values, rates = {"THETA_1": 3.0, "ETA_1": [0.0, 0.5]}, 3 * np.exp([0, 0.5])
    expected = [stats.poisson.logpmf([0, 4], 3).sum(), stats.poisson.logpmf(7, rates[1])]
    assert_allclose(log_likelihood(study, **values), expected)
    draws = observed_sites(study, **values)["Y"]["fn"].sample((4000,))[:, :, 0, 0]
    assert_allclose([draws.mean(0), draws.var(0)], [rates, rates], 0.08)


def test_a_grade_beside_a_concentration(read):
    error = "F_FLAG=TYPE\nY=F+EPS(1)\nIF (TYPE==1) Y=DV*F/100+(1-DV)*(1-F/100)"
    rows = "1,0,100,0,0\n1,1,0,60,0\n1,1,0,1,1\n1,2,0,0,1"
    study = read(PLAIN.format("").replace("Y=F+EPS(1)", error), rows, "ID TIME AMT DV TYPE")
    expected = stats.norm.logpdf(60, LEFT[0]) + np.log(LEFT[0] / 100 * (1 - LEFT[1] / 100))
    assert_allclose(log_likelihood(study, THETA_1=0.5, SIGMA_1_1=1.0), expected, 1e-5)


@pytest.mark.parametrize(("protocol", "lost"), [("", 4 - 1), ("(ONLY OBSERVATIONS)", 0)])
def test_repeated_events_count_the_hazard_from_the_record_before(read, protocol, lost):
    body = "$SUBS ADVAN6\n$MODEL COMP=(HAZ)\n$PK\nH=THETA(1)*EXP(ETA(1))\n$DES\nDADT(1)=2*H*T\n"
    body += f"$ERROR {protocol}\nIF (NEWIND.NE.2) OLD=0\nY=EXP(OLD-A(1))\nOLD=A(1)\n"
    body += "IF (DV==1) Y=Y*2*H*TIME\n$THETA (0,.1)\n$OMEGA .1\n$EST LAPLACE LIKE"
    rows = "1,0,0,0\n1,1,1,0\n1,2,0,2\n1,3,1,0\n1,5,0,0\n2,0,0,0\n2,4,0,0"
    study = read(body, rows, "ID TIME DV EVID")
    expected = [np.log(0.2 * 0.6) - 0.1 * (25 - lost), -0.1 * np.e * 16]
    assert_allclose(log_likelihood(study, THETA_1=0.1, ETA_1=[0.0, 1.0]), expected, 1e-5)
    assert observed_sites(study)["Y"]["fn"].sample().isnan().all()


@pytest.mark.parametrize("method", ["M3", "M4"])
def test_values_below_a_limit(read, method):
    body = "$PRED\nM=THETA(1)*TIME\nBELOW=PHI(0.7-M)\nIF (BLQ.EQ.0.OR.NPDE_MODE.EQ.1) THEN\n"
    body += "F_FLAG=0\nY=M+EPS(1)\nELSE\nF_FLAG=1\nY={}\nENDIF\n$THETA 0.5\n$SIGMA 1 FIX\n"
    y = {"M3": "BELOW+1E-30", "M4": "(BELOW-PHI(-M))/(1-PHI(-M))"}[method]
    study = read(body.format(y), "1,1,1,0\n1,4,0,2", "ID TIME BLQ DV")
    below = stats.truncnorm.logcdf(0.2, -0.5 if method == "M4" else -np.inf, np.inf)
    assert_allclose(log_likelihood(study, THETA_1=0.5), below + stats.norm.logpdf(0), 1e-6)
    assert (study[1].lower is not None) == (method == "M3")


def test_a_mixture_is_a_class_of_each_subject(read):
    body = "$MIX\nNSPOP=2\nP(1)=THETA(1)\nP(2)=1-P(1)\n$PRED\nEST=MIXEST\nM=THETA(2)\n"
    body += "IF (MIXNUM==2) M=THETA(3)\nY=M+EPS(1)\n$THETA (0,.3,1) 1 5\n$SIGMA 1"
    model, data = study = read(body, "1,1\n2,4", "ID DV")
    assert_allclose(predicted(study, subpopulation=[1, 0]), [5, 1])
    given = pyro.condition(model, {"THETA_1": torch.tensor(0.3)})
    site = pyro.poutine.trace(given).get_trace(data).nodes["subpopulation"]
    assert_allclose(site["fn"].probs, [[0.3, 0.7]] * 2, 1e-6)


def test_rows_that_share_an_l2_share_their_errors(read):
    body = "$PRED\nY=THETA(1)+EPS(1)\nIF (DVID==2) Y=2*THETA(1)+EPS(2)\n$THETA 1 FIX\n"
    rows = "1,1,2,1,1\n1,1,5,2,1\n1,2,3,1,2\n1,2,1,2,3\n1,3,0,2,4"
    study = read(body + "$SIGMA BLOCK(2) 1 1.2 4 FIX", rows, "ID TIME DV DVID L2")
    joint = stats.multivariate_normal([1, 2], [[1, 1.2], [1.2, 4]])
    alone = stats.norm.logpdf([3, 1, 0], [1, 2, 2], [1, 2, 2]).sum()
    assert_allclose(log_likelihood(study), joint.logpdf([2, 5]) + alone)
    draws = observed_sites(study)["Y"]["fn"].sample((4000,))[:, 0, 0]
    assert_allclose(np.cov(draws.T), joint.cov, 0.1)


INFORMED = "$PRED\nY=THETA(1)+THETA(2)*TIME+THETA(3)*ID+ETA(1)+ETA(2)*TIME+EPS(1)\n$THETA 1 2 3\n"
INFORMED += "$OMEGA BLOCK(2) 1 .1 1\n$SIGMA 1\n$EST INTER\n$PRIOR NWPRI "
FORMS = {
    "named": "\n$OMEGAPD (7 FIX)\n$SIGMAPD 4 FIX\n$THETAP (5 FIX) (6 FIX)\n$SIGMAP .5 FIX\n"
    "$THETAPV BLOCK(2) FIX VALUES(2,1)\n$OMEGAP BLOCK(2) .3 .2 .4 FIX",
    "counted": "NTHETA=3, NETA=2, NEPS=1, NTHP=2, NETP=2, NEPP=1\n$THETA 5 FIX 6 FIX 7 FIX 4 FIX\n"
    "$OMEGA BLOCK(2) 2 1 2 FIX\n$OMEGA BLOCK(2) .3 .2 .4 FIX\n$SIGMA .5 FIX",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_prior_is_normal_and_inverse_wishart_about_its_mode(read, form):
    with pytest.warns(UserWarning, match="only with priors=True"):
        model, data = read(INFORMED + FORMS[form], "1,1,1\n2,2,1", "ID TIME DV")
    gaps = []
    for *thetas, a, b, r, s in np.random.default_rng(0).uniform(0.1, 0.9, (3, 7)):
        names = [
            "THETA_1",
            "THETA_2",
            "THETA_3",
            "OMEGA_1_1",
            "OMEGA_2_2",
            "corr(ETA_1,ETA_2)",
            "SIGMA_1_1",
        ]
        given = dict(zip(names, torch.tensor([*thetas, a, b, r, s]), strict=True))
        trace = pyro.poutine.trace(pyro.condition(model, given)).get_trace(data)
        omega = np.array([[a, r * (a * b) ** 0.5], [r * (a * b) ** 0.5, b]])
        expected = stats.multivariate_normal.logpdf(thetas[:2], [5, 6], [[2, 1], [1, 2]])
        expected += stats.invwishart.logpdf(omega, 7 - 3, 7 * np.array([[0.3, 0.2], [0.2, 0.4]]))
        expected += stats.invwishart.logpdf(s, 4 - 2, 4 * 0.5)
        gaps.append(trace.log_prob_sum(lambda name, _, own=names: name in own) - expected)
    assert np.ptp(gaps) < 1e-9
    assert model.priors
    assert not read(INFORMED + FORMS[form] + "\n$EST NOPRIOR=1", "1,1,1", "ID TIME DV")[0].priors


@pytest.mark.parametrize(
    ("prior", "problem"),
    [
        ("\n$OMEGAP BLOCK(2) 1 0 1 FIX", "1 block.* needs its degrees of freedom"),
        ("\n$OMEGAP 1 FIX\n$OMEGAPD 3 FIX", "ends inside a block"),
        ("\n$THETAP 1 FIX", "NTHP=1 does not end where a block does"),
        ("NPEXP=2", "one prior experiment"),
    ],
)
def test_a_prior_must_match_the_model(read, prior, problem):
    with pytest.raises(ValueError, match=rf"\$PRIOR, line 10: .*{problem}"):
        read(INFORMED + prior, "1,1,1\n2,2,1", "ID TIME DV")


def test_a_design_has_its_groups(read):
    rows, items = "9,1,1,1,.75\n9,2,1,1,.\n3,5,1,2,.25\n3,6,1,2,.", "ID TIME DV ARM SHARE"
    model, data = read(CLOCK + "$DESIGN GROUPSIZE=2", rows, items)
    assert (model.planned, data.values, data.times[:, 0].tolist()) == (True, None, [5, 5, 1, 1])
    data = read(CLOCK + "$DESIGN GROUPSIZE=2 STRAT=ARM STRATF=SHARE", rows + "\n3,7,1,2,.", items)[
        1
    ]
    assert data.mask.sum((1, 2)).tolist() == [3, 2, 2, 2]


def test_an_ext_gives_the_values_of_the_sites(read, tmp_path):
    body = "$PRED\nY=THETA(1)+THETA(2)+ETA(1)+ETA(2)+ETA(3)+EPS(1)\n$THETA 1 (2 FIX)\n"
    model, _ = read(body + "$OMEGA BLOCK(3) VALUES(1,.1)\n$SIGMA 1", "1,1", "ID DV")
    names = ",".join(f"OMEGA({i + 1},{j + 1})" for i, j in zip(*np.tril_indices(3), strict=True))
    table = f"TABLE NO. 1: a\nITERATION,THETA1,THETA2,SIGMA(1,1),{names},OBJ\n-1000000000,{{}},7\n"
    path, omega = tmp_path / "r.ext", "4,1,1,-2,0.5,9"
    path.write_text(table.format(f"0,2,1,{omega}") + table.format(f"5,2,3,{omega}"))
    inverse = np.linalg.inv([[4, 1, -2], [1, 1, 0.5], [-2, 0.5, 9]])
    partial = -inverse[1, 2] / np.sqrt(inverse[1, 1] * inverse[2, 2])
    assert_allclose(
        [*model.values_from(path).values()], [5, 4, 1, 0.5, 9, -1 / 3, partial, 3], 1e-4
    )
    for row, problem in {f"5,2.5,3,{omega}": r"THETA\(2\) = 2.5", "5,2": "lacks 'OMEGA"}.items():
        path.write_text(table.format(row))
        with pytest.raises(ValueError, match=problem):
            model.values_from(path)


WHOLE = """$ABBR REPLACE ETA(OCC)=ETA(2,3) DECLARE INTEGER I
$SUBROUTINES ADVAN13 TOL=6
$MODEL COMP=(GUT,DEFDOSE) COMP=(BODY DEFOBS)
$MIX
NSPOP=2
P(1)=THETA(3)
P(2)=1-THETA(3)
$PK
IF (AMT.GT.0) TDOS=TIME
K=THETA(KE)*EXP(ETA(1)+ETA(OCC))*MIXNUM
MTIME(1)=2
ALAG1=THETA(2)
$DES
DADT(1)=-A(GUT)*(1+MPAST(1))
DADT(BODY)=A(1)-K*A(2)
$ERROR
IF (NEWIND.NE.2) OLD=0
IF (DV<1) THEN
F_FLAG=1
Y=PHI((1-F)/SQRT(SIGMA(1,1)))
ELSE
F_FLAG=0
Y=F+OLD+EPS(1)+TIME-TDOS
ENDIF
OLD=A(2)
$THETA KE=(0,0.5,9) (0.1 FIX)x1 (0,.5,1)
$OMEGA .1
$OMEGA BLOCK(1) .2
$OMEGA BLOCK SAME
$SIGMA BLOCK(2) VALUES(1,0.1)
$PRIOR NWPRI NTHETA=3
$THETAP (.4 FIX)
$THETAPV 2 FIX
$OMEGAP .1 FIX .2 FIX
$OMEGAPD (3 FIX)x2
$DESIGN GROUPSIZE=2 STRAT=OCC STRATF=AMT
$TABLE ID K FILE=tab"""


def damaged(text, seed):
    """With a few pieces dropped, doubled, moved or replaced."""
    rng = random.Random(seed)
    for _ in range(rng.randint(1, 3)):
        at, other = (rng.randrange(len(text)) for _ in range(2))
        odd = [*"()=,;$&*-.\"'\n\t 09X", "1E999", "-1", "99999999999", "\0", "é", "(" * 50, ""]
        piece = rng.choice([rng.choice(odd), text[other : other + rng.randint(1, 30)]])
        text = text[:at] + piece + text[at + rng.choice([0, 1, 1, 4, 20]) :]
    return text


def read_damaged(folder, seed):
    head = "$PROB\n$INPUT ID DATE=DROP TIME AMT DV OCC\n$DATA d.csv IGNORE=(OCC.GT.2)\n"
    rows = "1,3/4,8:00,100,.,1\n1,3/4,9:30,0,5,1\n1,3/5,8:00,0,0.5,2\n"
    files = {"r.mod": head + WHOLE, "d.csv": rows + "2,1/1,0,9,.,1\n2,1/1,1,0,3,1"}
    for name, text in files.items():
        harmed = seed is not None and (name == "d.csv") == (seed % 4 == 0)
        (folder / name).write_text(damaged(text, seed) if harmed else text, encoding="utf-8")
    with warnings.catch_warnings(action="ignore"):
        return lw.formats.read_nonmem(folder / "r.mod")


def test_a_damaged_stream_is_read_or_refused(tmp_path):
    assert read_damaged(tmp_path, None)[0].etas == ["ETA_1", "ETA_2", "ETA_3"]
    for seed in range(30):
        with contextlib.suppress(ValueError):
            read_damaged(tmp_path, seed)
