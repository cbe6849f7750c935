//! Sends calls of the C library to other functions, for checks, and where wasi-libc differs from Linux or from Arm.

use super::text::names;
use std::collections::HashSet;

/// The functions that `errno.c` replaces because they take or give error numbers.
const ERROR_FUNCTIONS: [&str; 4] = ["strerror", "strerror_r", "perror", "clock_nanosleep"];
/// Those that it replaces because they set `errno` for text that is no number.
const CONVERSIONS: &str = "strtol strtoul strtoll strtoull strtoimax strtoumax strtof strtod strtold atof scanf fscanf sscanf";
/// The functions that `library.c` checks.
const CHECKED_FUNCTIONS: [&str; 5] = ["fwrite", "write", "strcpy", "strncpy", "strcat"];
/// The math functions that set `errno`: the macro of `errno.c`, whether a zero is an underflow, and the names.
const FALLIBLE_MATH: [(&str, bool, &str); 5] = [
    (
        "UNARY",
        false,
        "acos acosh asin atanh cos cosh expm1 lgamma log log10 log1p log2 sin sinh sqrt tan y0 y1",
    ),
    ("UNARY", true, "erfc exp exp2 exp10 tgamma"),
    ("BINARY", false, "fdim fmod hypot remainder"),
    ("BINARY", true, "pow"),
    ("SCALING", true, "ldexp scalbln scalbn"),
];
/// The other functions that have a `long double` form with `l` added.
const OTHER_MATH: &str = "asinh atan atan2 cbrt ceil copysign erf fabs floor fma fmax fmin frexp ilogb llrint llround \
    logb lrint lround modf nan nearbyint nextafter remquo rint round sincos tanh trunc cabs cacos cacosh carg casin \
    casinh catan catanh ccos ccosh cexp cimag clog conj cpow cproj creal csin csinh csqrt ctan ctanh";
const OTHER_LONG_DOUBLE: [(&str, &str); 4] = [
    ("strtold", "strtod"),
    ("wcstold", "wcstod"),
    ("nexttoward", "nextafter"),
    ("nexttowardl", "nextafter"),
];

/// The functions that the sources use and don't define.
fn imported(sources: &[String]) -> HashSet<String> {
    let named = |keyword: &str| -> HashSet<String> {
        let lines =
            sources.iter().flat_map(|ir| ir.lines()).filter(|line| line.starts_with(keyword));
        lines.filter_map(|line| Some(names(line, '@').next()?[1..].to_owned())).collect()
    };
    &named("declare ") - &named("define ")
}

fn rename(sources: &mut [String], from: &str, to: &str) {
    let [from, to] = [from, to].map(|name| format!("@{name}"));
    let declares = |line: &str, name: &str| {
        line.starts_with("declare ") && names(line, '@').next() == Some(name)
    };
    for ir in sources {
        let is_declared = ir.lines().any(|line| declares(line, &to));
        let mut renamed = String::new();
        for line in ir.lines().filter(|line| !(is_declared && declares(line, &from))) {
            let mut done = 0;
            for ((at, _), name) in line.match_indices('@').zip(names(line, '@')) {
                let is_in_text = line[..at].matches('"').count() % 2 == 1;
                if name == from && !is_in_text {
                    renamed.extend([&line[done..at], &to]);
                    done = at + from.len();
                }
            }
            renamed.extend([&line[done..], "\n"]);
        }
        *ir = renamed;
    }
}

/// For sources whose `long double` is a `double`: `sqrtl` becomes `sqrt`.
pub(crate) fn narrow_long_double(sources: &mut [String]) {
    let imported = imported(sources);
    let math = FALLIBLE_MATH
        .iter()
        .map(|(.., names)| *names)
        .chain([OTHER_MATH])
        .flat_map(str::split_whitespace);
    let others = OTHER_LONG_DOUBLE.map(|(wide, narrow)| (wide.to_owned(), narrow));
    for (wide, narrow) in math.map(|name| (format!("{name}l"), name)).chain(others) {
        if imported.contains(&wide) {
            rename(sources, &wide, narrow);
        }
    }
}

/// Sends the calls of [`CHECKED_FUNCTIONS`] to `library.c`.
pub(crate) fn check_calls(sources: &mut [String]) {
    let imported = imported(sources);
    for name in CHECKED_FUNCTIONS.into_iter().filter(|name| imported.contains(*name)) {
        rename(sources, name, &format!("warpguard_{name}"));
    }
}

pub(crate) fn uses_errno(sources: &[String]) -> bool {
    let imported = imported(sources);
    ERROR_FUNCTIONS.iter().chain(&["__errno_location"]).any(|name| imported.contains(*name))
}

/// Gives the text of `errno.c` for these sources, and sends their calls there.
pub(crate) fn translate_errno(sources: &mut [String]) -> String {
    let (imported, mut text) = (imported(sources), include_str!("../../c/errno.c").to_owned());
    let mut wrapped = Vec::from(ERROR_FUNCTIONS.map(String::from));
    wrapped.extend(CONVERSIONS.split(' ').map(String::from));
    for (form, underflows, names) in FALLIBLE_MATH {
        for name in names.split_whitespace() {
            for (ty, suffix) in [("double", ""), ("float", "f"), ("long double", "l")] {
                let name = format!("{name}{suffix}");
                if imported.contains(&name) {
                    text += &format!("{form}({ty}, {name}, {})\n", u8::from(underflows));
                    wrapped.push(name);
                }
            }
        }
    }
    for name in wrapped.iter().filter(|name| imported.contains(*name)) {
        rename(sources, name, &format!("warpguard_{name}"));
    }
    text
}
