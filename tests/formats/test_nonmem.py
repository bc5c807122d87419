import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import expm

import pyro_localw2 as lw

pytest.importorskip("pharmpy", reason="the nonmem extra is not installed")
from benchmarks import stream_models, streams

ROWS = "ID,TIME,AMT,DV 1,0,100,. 1,1,0,5 1,3,0,4 2,0,50,. 2,2,0,2"
DOSES, TIMES = np.array([100, 100, 50]), np.array([1, 3, 2])
RECORDS = {
    "SUBROUTINES": "ADVAN1",
    "PK": "K = THETA(1)*EXP(ETA(1))",
    "ERROR": "Y = F + EPS(1)",
    "THETA": "(0,0.1)",
    "OMEGA": "0.09",
    "SIGMA": "0.04",
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(rows=ROWS, options="", free=False, **records):
        """The rows are separated by spaces, and the lines of a record by bars."""
        folder = tmp_path_factory.mktemp("stream")
        (folder / "data.csv").write_text("\n".join(rows.split()))
        first = {"PROBLEM": "", "INPUT": rows.split()[0].replace(",", " ")}
        records = first | {"DATA": f"data.csv IGNORE=@ {options}"} | RECORDS | records
        text = "".join(f"${name} {body}\n" for name, body in records.items() if body is not None)
        (folder / "run.mod").write_text(text.replace("|", "\n"))
        return lw.formats.read_nonmem(folder / "run.mod", free=free)

    return read


def predicted(study, moment="loc", **values):
    model, data = study
    return getattr(model.predict(data, **values), moment)[data.mask].numpy()


def trace(study, **values):
    model, data = study
    values = {name: torch.as_tensor(x, dtype=torch.float64) for name, x in values.items()}
    return pyro.poutine.trace(pyro.condition(model, values)).get_trace(data)


def test_phenobarbital_has_nonmems_individual_predictions():
    model, data = lw.formats.read_nonmem(stream_models.EXAMPLES / "pheno.mod")
    phi, table, run = (
        pd.read_csv(stream_models.EXAMPLES / f"pheno.{x}", sep=r"\s+", skiprows=1, index_col=0)
        for x in ("phi", "tab", "ext")
    )
    values = dict(zip(streams.NAMES, run.loc[-1_000_000_000, streams.COLUMNS], strict=True))
    values |= {"ETA_CL": phi["ETA(1)"].tolist(), "ETA_VC": phi["ETA(2)"].tolist()}
    assert_allclose(predicted((model, data), **values), table.CIPREDI[table.DV > 0], 1e-4)


def test_a_fit_gives_the_estimates_of_the_analysis_of_variance(read):
    rng = np.random.default_rng(0)
    y = 5 + rng.normal(size=(20, 1)) + 0.5 * rng.normal(size=(20, 3))
    rows = "ID,DV " + " ".join(f"{i},{value}" for (i, _), value in np.ndenumerate(y))
    code = {
        "SUBROUTINES": None,
        "PK": None,
        "ERROR": None,
        "PRED": "Y = THETA(1) + ETA(1) + EPS(1)",
    }
    model, data = read(rows, THETA="3 ; MEAN", OMEGA=".3 ; BETWEEN", SIGMA="1 ; WITHIN", **code)
    fit = lw.fit(model, data, seed=0, steps=10, progress=False)
    within = y.var(1, ddof=1).mean()
    expected = {"MEAN": y.mean(), "BETWEEN": y.mean(1).var() - within / 3, "WITHIN": within}
    estimates = fit.estimates().xs("value", level="statistic")["estimate"]
    assert estimates.to_dict() == pytest.approx(expected, rel=0.02)
    assert model.parameters(fit).to_dict() == pytest.approx(expected, rel=0.02)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Lag and bioavailability", "Weibull absorption"])
def test_a_stream_from_pharmpy_predicts_as_the_model_by_hand(name, tmp_path):
    variant = stream_models.VARIANTS[name]
    assert streams.largest_error(stream_models.generate(variant, tmp_path), variant, 1) < 1e-5


@pytest.mark.parametrize("name", ["dosing_scenarios", "varying_weight"])
def test_nonmems_own_predictions(read, shared_data, name):
    table = pd.read_csv(shared_data / f"{name}.csv").assign(DV=1)
    table = table.assign(WT=table.get("WT", 70)).drop(columns="CL", errors="ignore")
    pk = "CL=THETA(1)*(WT/70)**0.75*EXP(ETA(1))|V=20|KA=1.5|S2=V/1000"
    pk += "|ALAG2=LAGT|F2=BIOAV|R2=RAT2|D2=DUR2"
    study = read(table.to_csv(index=False), SUBROUTINES="ADVAN2,TRANS2", PK=pk, THETA="1.1")
    assert_allclose(predicted(study), table.NONMEM[table.EVID == 0], rtol=2e-4, atol=1e-6)


def _library_cases():
    two = np.array([[-0.5, 0.1], [0.3, -0.1]])
    three = np.array([[-0.55, 0.1, 0.02], [0.3, -0.1, 0], [0.05, 0, -0.02]])
    (a, b), (x, y, z) = (np.sort(-np.linalg.eigvals(m)).tolist()[::-1] for m in (two, three))
    codes = {
        "3 TRANS1": "K=.2 K12=.3 K21=.1",
        "3 TRANS3": "CL=2 V=10 Q=3 VSS=40",
        "3 TRANS4": "CL=2 V1=10 Q=3 V2=30",
        "3 TRANS5": f"ALPHA={a} BETA={b} AOB={(a - 0.1) / (0.1 - b)}",
        "3 TRANS6": f"ALPHA={a} BETA={b} K21=.1",
        "4 TRANS4": "CL=2 V2=10 Q=3 V3=30 KA=1",
        "4 TRANS6": f"ALPHA={a} BETA={b} K32=.1 KA=1",
        "11 TRANS4": "CL=2 V1=10 Q2=3 V2=30 Q3=.5 V3=25",
        "11 TRANS6": f"ALPHA={x} BETA={y} GAMMA={z} K21=.1 K31=.02",
        "12 TRANS1": "K=.2 K23=.3 K32=.1 K24=.05 K42=.02 KA=1",
        "7|$MODEL COMP=(DEPOT) COMP(CENTRAL) COMP=(FAT)": "K12=1 K2T3=.3 K32=.1 K24=.2",
    }
    for advan, code in codes.items():
        matrix, oral = three if advan.startswith("1") else two, "KA" in code or "DEPOT" in advan
        if oral:
            matrix = np.pad(matrix, (1, 0))
            matrix[:2, 0] = -1, 1
        yield pytest.param(advan, code, [expm(matrix * t)[int(oral), 0] for t in TIMES], id=advan)


@pytest.mark.parametrize(("advan", "code", "expected"), list(_library_cases()))
def test_the_library_agrees_with_the_matrix_exponential(read, advan, code, expected):
    pk = code.replace(" ", "|") + "|F1=THETA(1)*EXP(ETA(1))"
    assert_allclose(
        predicted(read(SUBROUTINES=f"ADVAN{advan}", PK=pk)), 0.1 * DOSES * expected, 1e-5
    )


def test_advan10_saturates(read):
    left = predicted(read(SUBROUTINES="ADVAN10", PK="VM=100*THETA(1)*EXP(ETA(1))|KM=30"))
    assert_allclose(DOSES - left + 30 * np.log(DOSES / left), 10 * TIMES, rtol=1e-5)


@pytest.fixture(scope="module")
def branching(read):
    code = """Z = 1
    IF (THETA(1).GT.0) THEN
        Z = Z + 1
        IF (THETA(2).GT.1.OR.(THETA(2).LT.-1.AND..NOT.(THETA(1) > 2))) THEN
            Z = 10*Z
        ELSE IF (Z.EQ.2.AND.THETA(2).GT.0) THEN
            Z = -2**2 + 1/2
        ENDIF
        Z = Z + MAX(THETA(2), 5D-1) ; a comment
    ELSE
        z = 2**3**2 - 8/4/2 - &
            ABS(theta(1))
    END IF
    IF (ICALL.EQ.4) CALL RANDOM(2,R)
    Y = Z + ETA(1) + ERR(1)"""
    return read(SUBROUTINES=None, PK=None, ERROR=None, PRED=code, THETA="(1)x2 3 fix 300 FIX")


@given(st.floats(-3, 3), st.floats(-3, 3))
def test_code_means_what_it_does_in_fortran(branching, a, b):
    z = 20 if b > 1 or (b < -1 and not a > 2) else -3.5 if b > 0 else 2
    expected = z + max(b, 0.5) if a > 0 else 511 - abs(a)
    assert_allclose(predicted(branching, THETA_1=a, THETA_2=b), expected)


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ("IGNORE=(G.EQ.a,W.GT.65)", [2]),
        ("ACCEPT=(G=a, W>=80)", [1, 3]),
        ("ignore=(W.eqn.6E1)", [1, 3]),
        ("IGNORE=(G.EQ.'c') IGNORE=(ID.LT.2)", [2]),
        ('IGNORE=(G.EQ."@x.__class__")', [1, 2, 3]),
    ],
)
def test_ignore_and_accept_take_any_of_their_conditions(read, options, ids):
    rows = "ID,TIME,DV,G=DROP,W 1,0,1,a,50 2,0,1,b,60 3,0,1,c,80"
    assert read(rows, options)[1].ids.tolist() == ids


def test_doubtful_data_is_announced(read):
    with pytest.warns(UserWarning, match="compares text"):
        assert len(read("ID,TIME,DV 1.0,0,1 2.0,0,1", "IGNORE=(ID.EQ.1)")[1]) == 2
    with pytest.warns(UserWarning, match="line 3: 1 row.* no DV"):
        read("ID,TIME,DV 1,0,1 1,1,.")
    with pytest.warns(UserWarning, match="line 2: 1 row.* no W"):
        read("ID,TIME,DV,W 1,0,1,. 1,1,1,2", ERROR="Y = F + W + EPS(1)")
    with pytest.warns(UserWarning, match=r"\['THETA_2'\] have no effect"):
        read(THETA="0.1 2")


def test_synonyms_clock_times_and_ids_that_come_again(read):
    rows = "SUBJ=ID,DAT2=DROP,TIME,DOSE=AMT,DV=CONC"
    rows += " 7,2020/1/1,23:30,100,. 7,2020/1/2,0:30,.,5 8,2020/1/1,8:00,1D2,. 8,2020/1/1,11:00,0,4"
    study = read(rows + " 7,2020/3/1,8:00,50,. 7,2020/3/1,10:00,0,2")
    assert study[1].ids.tolist() == ["7", "7#2", "8"]
    assert_allclose(predicted(study), (DOSES * np.exp(-0.1 * TIMES))[[0, 2, 1]], 1e-5)


def test_each_formula_reads_an_item_where_nonmem_does(read):
    rows = "ID,TIME,AMT,DV,W 1,0,100,.,1 1,0,0,9,7 1,2,0,9,2 1,3,100,.,3 1,4,0,9,4"
    rows += " 2,0,100,.,5 2,1,0,9,5"
    pk = "K=W*THETA(1)*EXP(ETA(1))|F1=1/W|A_0(1)=W|IF (AMT.GT.0) TDOS=TIME"
    study = read(rows, PK=pk, ERROR="Y = F + 1000*W + 10000*(TIME - TDOS) + EPS(1)")
    amounts = (
        101,
        101 * np.exp(-0.4),
        (101 * np.exp(-0.7) + 100 / 3) * np.exp(-0.4),
        25 * np.exp(-0.5),
    )
    assert_allclose(predicted(study) - [7000, 22_000, 14_000, 15_000], amounts, 1e-5)
    assert_allclose(predicted((study[0], study[1][1])), predicted(study)[-1])
    assert_allclose(predicted(pickle.loads(pickle.dumps(study))), predicted(study))


def test_observations_at_one_time_become_channels(read):
    rows = "ID,TIME,AMT,DV,CMT,FLAG 1,0,100,.,1,0 1,1,0,5,1,0 1,1,0,6,2,0 1,1,0,7,2,1"
    error = "IF (FLAG.EQ.0) Y = CMT*F*EXP(EPS(1))|IF (FLAG.EQ.1) Y = A(1) + A(2) + EPS(1) + EPS(2)"
    pk, sigma = "K=THETA(1)*EXP(ETA(1))|KA=1|S2=2", "BLOCK(2) 0.04 0.01 0.19"
    study = read(rows, SUBROUTINES="ADVAN2", PK=pk, ERROR=error, SIGMA=sigma)
    depot, central = 100 / np.e, 100 / 0.9 * (np.exp(-0.1) - np.exp(-1))
    assert study[1].channels == ("CMT=1,FLAG=0", "CMT=2,FLAG=0", "CMT=2,FLAG=1")
    assert_allclose(predicted(study), [depot, central, depot + central], 1e-5)
    assert_allclose(predicted(study, "scale"), [0.2 * depot, 0.2 * central, 0.5], 1e-5)


def test_method_m3_is_censoring(read):
    error = "F_FLAG=0|Y=F+EPS(1)|IF (DV.LT.4) THEN|F_FLAG=1|Y=PHI((4-F)/SQRT(SIGMA(1,1)))|ENDIF"
    site = trace(read(ERROR=error), THETA_1=1.2, ETA_1=[0, 0], SIGMA_1_1=9.0).nodes["Y"]
    noise = stats.norm(DOSES * np.exp(-1.2 * TIMES), 3)
    expected = [noise.logpdf([5, 4, 0])[:2].sum(), noise.logcdf(4)[2]]
    assert_allclose(site["fn"].log_prob(site["value"]), expected, 1e-5)


def test_omega_keeps_its_blocks_bands_and_fixed_values(read):
    omega = (
        "BLOCK(3) 1 ; A|.3 2 0 -.5 3|$OMEGA BLOCK(1) .4|$OMEGA BLOCK SAME(2)|$OMEGA .5 FIX 0 FIX"
    )
    pk = "K = THETA(1)*THETA(2)*EXP(" + "+".join(f"ETA({i})" for i in range(1, 9)) + ")"
    study = read(PK=pk, OMEGA=omega, THETA="(-1,.1,2) ; SLOPE|3 FIX")
    model, etas = study[0], np.random.default_rng(0).normal(size=(2, 7))
    shared = {name: x for name, x in model.parameters().items() if name[-3:] != "7_7"}
    shared |= {
        "corr(ETA_1,ETA_2)": 0.3 / 2**0.5,
        "corr(ETA_2,ETA_3|ETA_1)": -0.5 / (3 * 1.91) ** 0.5,
    }
    run = trace(study, **shared, **dict(zip(model.etas, etas.T, strict=True)))
    outside = [
        k for k, x in run.nodes.items() if x["type"] == "sample" and not x["cond_indep_stack"]
    ]
    assert len(outside) == 9  # 1 THETA, 3 variances, 2 correlations, SAME, SIGMA and the plate
    assert run.nodes["SLOPE"]["fn"].support.upper_bound == 2
    matrix = np.diag([1, 2, 3, 0.4, 0.4, 0.4, 0.5])
    matrix[[0, 1, 1, 2], [1, 0, 2, 1]] = 0.3, 0.3, -0.5, -0.5
    found = run.log_prob_sum(lambda name, site: name in model.etas)
    assert found.item() == pytest.approx(stats.multivariate_normal(cov=matrix).logpdf(etas).sum())
    assert model.parameters()["OMEGA_3_2"] == pytest.approx(-0.5)


def test_a_free_shape_merges_each_theta_with_its_eta(read):
    pk = "MU_1=LOG(THETA(1))|K=EXP(MU_1+ETA(1))|S1=EXP(THETA(2)+ETA(2))|F1=THETA(3)*EXP(ETA(3))"
    with pytest.warns(UserWarning, match=r"\['ETA_3'\] stay Gaussian"):
        study = read(PK=pk, THETA="(0,.1) ; KE|2 ; LOGV|1 FIX", OMEGA=".1 .1 .1", free=True)
    run = trace(study, KE=[0.2, 0.3], LOGV=[0.0, 1.0], ETA_3=[0.0, 0.0])
    assert not {"ETA_1", "OMEGA_1_1"} & set(run.nodes)
    expected = DOSES * np.exp(-np.array([0.2, 0.2, 0.3]) * TIMES - [0, 0, 1])
    assert_allclose(run.nodes["Y"]["fn"].base.loc[study[1].mask], expected, 1e-5)


def test_padding_at_the_log_of_zero_leaves_gradients_finite(read):
    rows = "ID,TIME,AMT,DV 1,0,9,. 1,1,0,1 1,3,0,1 2,2,9,. 2,3,0,1"
    model, data = read(rows, ERROR="Y = LOG(F) + EPS(1)")
    k = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    model.predict(data, THETA_1=k).loc[data.mask].sum().backward()
    assert k.grad.item() == pytest.approx(-5, rel=1e-4)


K = RECORDS["PK"]
REFUSED = {
    r"\$MIX, line 10: .* add up to 1": {"MIX": "NSPOP=2|P(1)=0.3|P(2)=0.3"},
    r"\$AES, line 10: this record": {"AES": "E(1)=0"},
    r"\$MSFI, line 10: .* binary file": {"MSFI": "run.msf"},
    r"\$PK, line 6: verbatim": {"PK": K + '|" CALL SYSTEM("ls")'},
    r"line 6: a DO WHILE must end": {"PK": K + "|DO WHILE (K.GT.1)|K=K/2|ENDDO"},
    r"line 6: MTIME\(1\) changes": {"PK": K + "|MTIME(1)=TIME+2"},
    "line 5: WT is not defined": {"PK": K + "*WT"},
    r"THETA\(2\) is not defined": {"PK": K + "*THETA(2)"},
    "__import__.* is not supported": {"PK": "K=__import__('os').getpid()"},
    "S1 keeps its value .* line 3": {"PK": K + "|IF (AMT.GT.0) S1=1|S1=S1*THETA(1)"},
    "TOP keeps its value": {"ERROR": "IF (NEWIND<2) TOP=0|IF (F>TOP) TOP=F|Y=TOP+EPS(1)"},
    "nests deeper": {"PK": "K=" + "(" * 5000 + "1" + ")" * 5000},
    "the limit is 0.2 MB": {"PK": "K=1|" * 60_000},
    "more than the limit of 200": {"THETA": "(1)x999999999"},
    "needs CL": {"SUBROUTINES": "ADVAN1 TRANS2", "PK": "V=1"},
    "ADVAN16 is not": {"SUBROUTINES": "ADVAN16"},
    "OTHER is not": {"SUBROUTINES": "ADVAN1 OTHER=mine.f90"},
    "F_FLAG must follow from the data": {"ERROR": "Y=F+EPS(1)|F_FLAG=0|IF (F<4) F_FLAG=1"},
    "not positive definite": {"OMEGA": "BLOCK(2) 1 2 1"},
    "REPL=2 is not": {"options": "REPL=2"},
    "does not compare one column": {"options": "IGNORE=(ID.EQ.1.AND.TIME.EQ.3)"},
    "line 2: rows that share an L2": {"rows": "ID,TIME,DV,L2 1,0,1,1 1,1,1,1"},
    "line 3: 'BLQ' in DV": {"rows": "ID,TIME,DV 1,0,1 1,1,BLQ"},
    "line 2: every row needs an ID": {"rows": "ID,TIME,DV -,-,- 1,1,1"},
    "line 3: TIME steps back": {"rows": "ID,TIME,DV 1,2,1 1,1,1"},
    "line 2: CMT must be": {"rows": "ID,TIME,DV,CMT 1,2,1,2"},
    "needs D1": {"rows": "ID,TIME,AMT,RATE,DV 1,0,9,-2,. 1,1,0,0,1"},
    "F1 changes while": {
        "rows": "ID,TIME,AMT,ADDL,II,DV,W 1,0,9,3,1,.,1 1,2,0,0,0,1,2",
        "PK": K + "|F1=W",
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused_by_name(read, message):
    with pytest.raises(ValueError, match=message):
        read(**REFUSED[message])
