"""Parses a column name into a set of meanings: `Grd_Prod_Pwr_Avg` is {power, mean}.

Names are segmented into known words regardless of letter case, so `WTC_ACWINDSP_MEAN` parses like
`wtc_AcWindSp_mean`. The words come from vendors' exports, public datasets and IEC 61400-25.
"""

import difflib
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

# By quantity and unit: the factor and offset that convert to the canonical unit.
UNITS: dict[str, dict[str, tuple[float, float]]] = {
    "watts": {
        "kw": (1, 0),
        "w": (1e-3, 0),
        "mw": (1e3, 0),
        "gw": (1e6, 0),
        "hp": (0.7457, 0),
        "percent": (1, 0),
        "pu": (1, 0),
    },
    "vars": {"kvar": (1, 0), "var": (1e-3, 0), "mvar": (1e3, 0)},
    "amperes": {"ampere": (1, 0), "ka": (1e3, 0)},
    "velocity": {
        "mps": (1, 0),
        "kmh": (1 / 3.6, 0),
        "mph": (0.44704, 0),
        "knots": (0.514444, 0),
        "ftps": (0.3048, 0),
        "cmps": (0.01, 0),
    },
    "turns": {"rpm": (1, 0), "radps": (9.549297, 0), "hz": (60, 0)},
    "arc": {"deg": (1, 0), "rad": (57.29578, 0)},
    "heat": {"celsius": (1, 0), "kelvin": (1, -273.15), "fahrenheit": (5 / 9, -160 / 9)},
}
# Applied in order to a name in lower case without accents.
NORMALIZATION_RULES = {
    r"wtur[._ ]?w(?![a-z])": " power ",  # In IEC 61400-25, W names the signal and not its unit.
    r"wtur[._ ]?var(?![a-z])": " reactive power ",
    r"\d+[ _-]?(min(ute[ns]?)?|sec)(?![a-z])(?<![a-z_ ]\d[ _]min)": " ",  # Such as "10 min".
    r"\d[ _]min(?=[ _](avg|average|mean))": " ",
    r"(?<![a-z\d])\d+(s|h|[ _-]?(secs|seconds?|mins|minutes|hrs?|hours?))(?![a-z])": " ",
    r"(?<![a-z])(ft|f(ee|oo)t)[ _]?(/|per|_)[ _]?s(ec(ond)?)?(?![a-z])|(?<![a-z])fps": " ftps ",
    r"(?<![a-z])cm[/_]s(ec)?(?![a-z])": " cmps ",
    r"(?<![a-z])mi(les?)?[ _]?(/|per|_)[ _]?h(r|our)?(?![a-z])": " mph ",
    r"(?<![a-z])m[ _]?(/|per)[ _]?s(ec)?(?![a-z²2])|(?<![a-z])m[ _]s(-1)?(?![a-z])": " mps ",
    r"met(er|re)s?[ _]?(/|per)[ _]?s(ec(ond)?)?(?![a-z])": " mps ",
    r"km[/_ ]hr?|km?ph": " kmh ",
    r"(?<![a-z])([km])[ _](wh?|var)(?![a-z])": r" \1\2 ",  # As a change of letter case leaves "kW".
    r"rad[/_]s": " radps ",
    r"(°|deg)/s": " rate ",
    r"(?<![a-z])(1|u|r|tr|rev)/min|min-1|(?<![a-z])upm": " rpm ",
    r"(°|(?<![a-z])(deg(rees?)?|grad|o))[ _.]?c(elsius)?(?![a-z])|[\[(]\W*c[\])]": " celsius ",
    r"(°|deg(rees?)?)[ _.]?f(?![a-z])|[\[(]f[\])]": " fahrenheit ",
    r"(?:(?<=[ _])|(?<=temp)|(?<=temperature))f(?=$|[ _](avg|mean))": " fahrenheit ",
    r"(°|deg(rees?)?)[ _.]?k(?![a-z])|(?<![a-z])k(?![a-z])": " kelvin ",
    r"°|(?<![a-z])(degrees?|grad)(?![a-z])": " deg ",
    r"[\[(]a[\])]|(?<![a-z])amp(ere)?s?(?![a-z])": " ampere ",
    r"(?<![a-z])kilowatts?(?![a-z])": " kw ",
    r"(?<![a-z])megawatts?(?![a-z])": " mw ",
    r"(?<![a-z])watts?(?![a-z])": " w ",
    r"horse ?power": " hp ",
    r"(?<![a-z])(kts?|kn|knot)(?![a-z])": " knots ",
    r"%": " percent ",
    r"(?<![a-z])t(?=\d)": " turbine ",
    r"low[ _-]?speed": " rotor ",
    r"high[ _-]?speed": " generator ",
    r"non[ _-]?drive": " rear ",
}
# The key lists what the words mean. "other" marks a signal that only resembles a channel.
WORDS_BY_MEANING = {
    "": "wtc wec wmet wtur wtrm wcnv wgdc trigri scada grd grid netz reseau red rede prod "
    "production produced produktion output out generated generation export lv net gross total "
    "tot actual act ac "
    "measured meas mes value val wert valeur valor data signal sensor anemometer anemo hor "
    "horizontal electrical electric elec el real instant of the and und de del du la da do di "
    "in at cont sump sys 机组 实际 实时 电网 发电",
    "mean": "avg average averaged ave ava mean mittel mittelwert mittlere moy moyenne media medio "
    "promedio medel middel gem gemiddelde keskiarvo srednia ort ortalama 平均 平均值",
    "wind": "wind wnd wd vent viento vento vind tuuli tuulen wiatr wiatru ruzgar ветра",
    "speed": "speed spd sp velocity vel geschwindigkeit geschw vitesse velocidad velocidade "
    "velocita hastighet hastighed styrke snelheid nopeus predkosc hiz hizi 速度 скорость",
    "wind speed": "wspd wspeed 风速 風速",
    "speed turning": "rotation rotational rotations revolutions drehzahl varvtal toerental "
    "turtall rotacao obroty 转速",
    "power": "power pwr pow patv pwrat leistung puissance potencia potenza effekt vermogen "
    "teho moc guc gucu 功率 有功 出力 мощность",
    "active": "active wirk activa ativa attiva aktiv aktif czynna активная",
    "reactive": "reactive react blind reactiva reativa reattiva reaktiv reaktif bierna lois",
    "reactive power": "prtv 无功",
    "current": "current curr cur strom courant corriente corrente stroom virta 电流",
    "phase": "phase phse phs ph fase",
    "temp": "temperature temp tmp tm tc temperatur temperatura temperatuur lampotila "
    "sicaklik sicakligi 温度 температура",
    "ambient": "ambient amb ambie ambiente ambiante outdoor outdoors outside external exterior "
    "exterieure ext ex exl environment environmental env air aussen umgebung umgebungs luft "
    "ute utomhus ude omgivelses buiten ulko esterna zewnetrzna otoczenia ortam dis "
    "环境 舱外 室外 воздуха",
    "ambient temp": "etmp 气温 外気温",
    "nacelle temp": "itmp",
    "nacelle": "nacelle nacel nacell nac wnac gondel gondola nacele navicella internal int "
    "intl inside 机舱 舱内",
    "rotor": "rotor rtr rot wrot rotore roottori lss mains 风轮 叶轮",
    "shaft": "shaft main",
    "generator": "generator gen wgen generateur generatrice generador gerador generatore hss "
    "发电机",
    "blade": "blade blades bld blds bl blatt pale pales pala palas blad lapa 叶片 桨叶",
    "pitch": "pitch pitc pth ptch pab calage paso passo 桨距 变桨",
    "angle": "angle angles ang winkel angulo angolo vinkel hoek kulma kat aci acisi position pos "
    "posicion orientation heading azimuth 角度 角 位置",
    "direction": "direction dir richtung direccion direcao direzione riktning retning richting "
    "suunta kierunek yonu",
    "wind direction": "wdir 风向",
    "nacelle direction": "ndir",
    "absolute": "absolute abs",
    "yaw": "yaw yw wyaw azimut 偏航",
    "relative": "relative rel vane misalignment girouette 对风",
    "error": "error err offset fehler",
    "spinner": "spinner spin nose cone",
    "hub": "hub nabe naben moyeu buje 轮毂",
    "hydraulic": "hydraulic hydraulics hydraulik hyd hydr hidraulico 液压",
    "gear": "gear gearbox gbx gbox ge getriebe multiplicateur multiplicadora 齿轮箱",
    "oil": "oil ol oel huile aceite oleo olio olja olie 油",
    "oil temp": "油温",
    "bearing": "bearing bear brg lager palier rodamiento cojinete 轴承",
    "winding": "winding windings wdg stator wicklung wicklungs devanado bobinado 绕组 定子",
    "side": "front rear nde drive end primary secondary collective",
    "remote": "mast met lidar sodar tower farm park plant site weather",
    "other": "min minimum minimal mini max maximum maximal maxi std stdev stddev sd sdv dev "
    "deviation standard sigma variance stdabw gust peak count counts counter endvalue timeon "
    "sum latest "
    "cumulative cum acc accumulated energy energie energia kwh mwh wh kvarh kva apparent schein "
    "factor cosphi cos theoretical theoretische theorique teorica curve potential possible psble "
    "available avail availability expected estimated est predicted forecast model simulated "
    "reference ref setpoint set soll sollwert target demand command cmd limit limitation "
    "curtailment curtailed derate rated nominal nenn capacity loss lost consumption consumed "
    "aux auxiliary import supply density adjusted corrected normalized normalised turbulence "
    "shear vertical rate torque pressure voltage volt freq frequency vibration humidity dew "
    "cabinet box panel controller control converter inverter transformer trafo motor moto battery "
    "brake fan pump heater heating cooler cooling coolant water inlet outlet slipring cpu "
    "difference diff delta quality valid mode cut 最大 最小 最大值 最小值 理论 设定",
    "date": "date datum fecha dato pvm tarih 日期",
    "time": "time zeit uhrzeit heure hora ora tid tijd aika czas saat 时间 时刻 время",
    "date time": "timestamp tmstamp stamp datetime dttm zeitstempel zeitpunkt horodatage "
    "horodate tidspunkt tidpunkt aikaleima",
    "year": "year jahr",
    "month": "month monat",
    "day": "day tag",
    "hour": "hour stunde",
    "minute": "minute",
    "second": "second seconds",
    "utc": "utc gmt",
    "local": "local lokal",
    "start": "start started begin beginn anfang from von debut inicio onset 开始 发生",
    "finish": "stop stopped ende until bis fin finish reset cleared 结束",
    "duration": "duration dauer duree duracion",
    "turbine": "turbine turb tur wtg wt wea wka anlage anlagen eolienne aerogenerador aerogerador "
    "aerogeneratore turbina turbin turbiini plantno peer 风机 机组号",
    "asset": "asset station unit device machine system instance",
    "name": "name nam id no nr num number identifier serial nom nombre 编号 名称",
    "ice": "ice icing iced eis vereisung vereist eisansatz givre givrage hielo gelo ghiaccio "
    "isning ising nedisning 结冰 覆冰",
    "state": "state status flag label detected detection alarm warning event present is has "
    "observed zustand",
    "code": "code codes alarmcode fault codigo 故障码 状态码 代码",
    "message": "message description text meldung 故障描述 描述",
    "comment": "comment comments note notes remark remarks source observer kommentar bemerkung",
}
# These are words only when they stand alone. Most are the codes of ENGIE's open data.
ABBREVIATIONS = {
    "p": "power", "q": "reactive power", "i": "current", "t": "temp", "ws": "wind speed",
    "wd": "wind direction", "wa": "wind direction", "ya": "nacelle direction", "va": "relative",
    "ot": "ambient temp", "yt": "nacelle temp", "rt": "hub temp", "ba": "pitch",
    "rs": "rotor speed", "ds": "generator speed", "dst": "winding temp", "gost": "gear oil temp",
    "ts": "date time", "dt": "date time", "ms": "velocity", "to": "finish", "on": "start",
    "off": "finish",
}  # fmt: skip
MEANINGS_BY_WORD = {
    word: meaning for meaning, words in WORDS_BY_MEANING.items() for word in words.split()
}
MEANINGS_BY_WORD |= {unit: quantity for quantity, units in UNITS.items() for unit in units}
MAX_WORD_LENGTH = max(map(len, MEANINGS_BY_WORD))
# The type of a PLC variable in Hungarian notation, as in `grWindSpeed` and `fActivePower`.
PLC_PREFIX = r"(g|m|in?|o|q)?_?(l?r|[fdbnx]|u?[dls]?i|dw)"
AVERAGING_WINDOW = re.compile(
    r"(?<![a-z\d])(\d+)(?:(?P<unit>s|h)|[ _-]?(?P<word>sec|min|hour|hr)[a-z]{0,4}"
    r"|(?<=(?:avg|ean)_\d)m)(?![a-z])"
)
SECONDS_BY_INITIAL = {"s": 1, "m": 60, "h": 3600}
# Meanings that do not make a word part of a signal's name.
NEUTRAL_MEANINGS = {"turbine", "asset", "name", "remote", "date", "time", "year", "month", "day"}
MAX_NAME_LENGTH = 200  # Longer names are truncated.
MIN_TYPO_WORD_LENGTH = 8  # In a shorter word, one edit often gives another word.
MIN_TYPO_SIMILARITY = 0.88


@dataclass(frozen=True)
class ParsedName:
    """The meanings, words, numbers and averaging window found in a column name."""

    meanings: frozenset[str]
    words: tuple[str, ...]
    unknown: frozenset[str]
    numbers: tuple[str, ...]  # Numbers and letters that distinguish sibling sensors.
    abbreviations: frozenset[str]  # The CODES in the name.
    window_seconds: int | None  # The averaging window, if the name states one.

    def find_unit(self, quantity: str) -> str | None:
        """Return the last word that is a unit of `quantity`, or None."""
        return next((word for word in reversed(self.words) if word in UNITS[quantity]), None)


@lru_cache(maxsize=8192)
def parse_name(name: str) -> ParsedName:
    """Normalize and segment the column `name`, and look up the meanings of its words."""
    name = re.sub(rf"(?<![A-Za-z]){PLC_PREFIX}(?=[A-Z][a-z])", "", name[:MAX_NAME_LENGTH])
    text = _normalize_text(name)
    window = AVERAGING_WINDOW.search(text)
    initial = (window["unit"] or window["word"] or "m")[0] if window else "s"
    window_seconds = int(window[1]) * SECONDS_BY_INITIAL[initial] if window else None
    for pattern, word in NORMALIZATION_RULES.items():
        text = re.sub(pattern, word, text)
    meanings, words, unknown, numbers = set[str](), list[str](), set[str](), list[str]()
    tokens = re.findall(r"\d+|[^\W\d_]+", text)
    for token in tokens:
        if token in ABBREVIATIONS:
            meanings.update(ABBREVIATIONS[token].split())
            continue
        for word in [token] if token.isdigit() else _segment_token(token) or [token]:
            words.append(word)
            meanings.update(MEANINGS_BY_WORD.get(word, "").split())
            if word.isdigit() or (len(word) == 1 and word.isascii()):
                numbers.append(word)
            elif word not in MEANINGS_BY_WORD:
                unknown.add(word)
    return ParsedName(
        frozenset(meanings),
        tuple(words),
        frozenset(unknown),
        tuple(numbers),
        frozenset(ABBREVIATIONS.keys() & tokens),
        window_seconds,
    )


def split_signal_name(name: str) -> tuple[str, str]:
    """Return the signal in the file's `name`, and the rest: `T01_power` is `power` and `T01`."""
    signal, rest = [], []
    for token in re.findall(r"[\[(].*?[\])]|[^\W_]+", name):
        parsed = parse_name(token)
        is_signal = parsed.meanings - NEUTRAL_MEANINGS and "turbine" not in parsed.meanings
        if is_signal and not parsed.unknown:
            signal.append(token)
        elif parsed.meanings or parsed.unknown or parsed.numbers:
            rest.append(token)
    if not signal:
        return "", name
    return " ".join(signal), " ".join(rest) if " " in name and "_" not in name else "_".join(rest)


def _normalize_text(name: str) -> str:
    text = name.replace("º", "°").replace("˚", "°").replace("\u0131", "i").replace("ø", "o")
    letters = unicodedata.normalize("NFKD", text.replace("\u2212", "-")).casefold()
    return "".join(char for char in letters if unicodedata.category(char) not in ("Mn", "Cf"))


def _segment_token(token: str) -> list[str] | None:
    """Split `token` into the fewest known words, tolerating a trailing letter or one typo."""
    segmentations: dict[int, list[str]] = {0: []}
    for end in range(1, len(token) + 1):
        candidates = [
            [*segmentations[start], token[start:end]]
            for start in range(max(end - MAX_WORD_LENGTH, 0), end)
            if start in segmentations
            and token[start:end] in MEANINGS_BY_WORD
            and token[start:end] != "w"
        ]
        if candidates:
            segmentations[end] = min(candidates, key=len)
    if len(token) in segmentations:
        return segmentations[len(token)]
    for start, words in segmentations.items():
        if len(rest := token[start:]) >= MIN_TYPO_WORD_LENGTH:
            same_prefix_words = [word for word in MEANINGS_BY_WORD if word[:3] == rest[:3]]
            if close_matches := difflib.get_close_matches(
                rest, same_prefix_words, 1, MIN_TYPO_SIMILARITY
            ):
                return [*words, *close_matches]
    if len(token) - 1 in segmentations and token[-1] in "abcuvw":
        return [*segmentations[len(token) - 1], token[-1]]
    # Where letter case is lost, only a prefix of two letters is distinct enough.
    if re.match(r"(g[rfdi]|lr)[a-z]{5}", token):
        return _segment_token(token[2:])
    return None
