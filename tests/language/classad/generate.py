"""Random expressions, mostly well typed, with enough ill-typed parts to reach every rule."""


def each(text, separator=None):
    return text.split(separator)


MY = {"Count": "4", "Label": '"job 7"', "Fits": "TARGET.Memory >= Count", "Loop": "Loop + 1", "Both": "1"}
TARGET = {
    "Memory": "8192",
    "Load": "0.25",
    "Spare": "Memory - Count",
    "Both": "2",
    "Gpu": "[n = 2; m = n * Both]",
}

LEAVES = {
    "n": each(
        "0 1 2 3 7 -1 -5 64 100 3725 90061 0.0 0.5 2.5 -1.5 1e3 1e-3 4294967296 true Count TARGET.Memory "
        "Load Spare Both MY.Both TARGET.Both Gpu.m"
    ),
    "b": ["true", "false", "Fits", "0", "1", "undefined"],
    "s": [
        *(
            f'"{text}"'
            for text in ("", "a", "A", "b", "abc", "aBc ab", "a,b", "b, a,,c", "1,2,3", "2.5 1", "42")
        ),
        *(
            f'"{text}"'
            for text in ("3.7x", "true", "u@h@i", "1.02", "1.10", "1.9", "00", "010", "0", r"q\"\\\t")
        ),
        "Label",
    ],
    "l": ["{}", "{1, 2, 3}", "{2.5, 1}", '{"a", "B"}', "{1, undefined}", '{1, "a"}', "{128, 1024}", "{true}"],
    "c": ["{[n = 1], [n = 3]}", "{Gpu}", "{}"],
    "d": ['","', '" "', '", "', '"."', '"ab"'],
    "e": ['"a=1 b=2"', '"b=3;a=x y"', "\"c='p q'\"", '""'],
    "f": ['""', '"i"', '"g"', '"f"', '"gfi"'],
    "i": ["0", "1", "2", "-1", "-2", "9"],
    "o": [f'"{symbol}"' for symbol in ("<", "<=", "==", "!=", ">", ">=", "is", "isnt")],
    "p": [
        f'"{pattern}"'
        for pattern in each(
            r"a ^a b$ (a|b)+ [[:alpha:]]{2} \\d+ (.)\\1 a.*?c ( "
            r"(?i)B (?<=a)b (b)(c)? \\bab [^a]"
        )
    ],
    "t": ['"x"', '""', r'"<\\0>"', r'"\\1"'],
    "x": ["undefined", "error", "Missing", "Loop", "MY.Memory", "TARGET.Count", "[a = 1]", "TARGET.Gpu"],
}
# In a form, $n stands for a part of the kind n, and $_ for a part of any kind.
FORMS = {
    "n": [
        *(f"$n {symbol} $n" for symbol in each("+ - * / % & | ^ << >> >>> ?:")),
        *(f"{name}($n)" for name in each("- + ~ int real floor ceiling round")),
        *(f"{name}($l)" for name in each("sum avg min max size")),
        *(f"{name}($s)" for name in each("int real size stringListSize stringListSum stringListAvg")),
        *(f"{name}($s, $d)" for name in each("stringListSize stringListMin stringListMax")),
        *each("- $n|($n)|($b ? $n : $n)|($n ? : $n)|ifThenElse($b, $n, $n)", "|"),
        *each("pow(size($l) + 2, $i)|pow($n * 1.0, $i)|quantize($n, $n)", "|"),
        *each("quantize($n, $l)|($l)[$i]|[a = $n; b = a + $n].b|countMatches(n > $i, $c)|debug($n)", "|"),
    ],
    "b": [
        *(f"$b {symbol} $b" for symbol in ("&&", "||")),
        *(f"${kind} {symbol} ${kind}" for kind in "ns" for symbol in each("== != < <= > >= =?= =!= is isnt")),
        *(f"is{kind}($_)" for kind in each("Undefined Error String Integer Real Boolean List ClassAd")),
        *(f"version{test}($s, $s)" for test in each("GT GE LT LE EQ")),
        *(f"stringList{test}($s, $s)" for test in each("Member IMember SubsetMatch ISubsetMatch sIntersect")),
        *(f"({name}($s, $s) {symbol} 0)" for name in ("strcmp", "stricmp", "versioncmp") for symbol in "<>"),
        *each("!$b|($b)|bool($_)|member($_, $l)|identicalMember($_, $l)|anyCompare($o, $l, $n)", "|"),
        *each("allCompare($o, $l, $n)|regexp($p, $s)|regexp($p, $s, $f)|regexpMember($p, $l)", "|"),
        *each(
            "stringList_regexpMember($p, $s)|version_in_range($s, $s, $s)|stringListMember($s, $s, $d)", "|"
        ),
    ],
    "s": [
        *each(
            "string($n)|string($b)|strcat($s, $n, $s)|join($d, $l)|join($d, $s, $n)|join($l)|toUpper($s)", "|"
        ),
        *each(
            "toLower($s)|substr($s, $i)|substr($s, $i, $i)|regexps($p, $s, $t)|regexps($p, $s, $t, $f)", "|"
        ),
        *each("replace($p, $s, $t)|replaceAll($p, $s, $t)|interval($i * 3725)|($s ?: $s)|envV1ToV2($e)", "|"),
        *each("mergeEnvironment($e, $e)|listToArgs($l)|unparse(Fits)", "|"),
    ],
    "l": [
        *each("{$n, $n}|{$s, $s}|{$_}|split($s)|split($s, $d)|splitUserName($s)|splitSlotName($s)", "|"),
        *each("argsToList($s)|evalInEachContext(n + $i, $c)", "|"),
    ],
}


def expression(random, depth=3, kind="_"):
    if kind == "_" or random.random() < 0.06:
        kind = random.choice("nnbbsslxx")
    if depth == 0 or kind not in FORMS or random.random() < 0.15:
        return random.choice(LEAVES[kind])
    first, *parts = random.choice(FORMS[kind]).split("$")
    return first + "".join(expression(random, depth - 1, part[0]) + part[1:] for part in parts)
