//! Reads expressions in the text form of a `pg_node_tree`.

use std::ops::RangeInclusive;

use pagefile::{FIRST_USER_OID, Oid, Value};

/// The built-in functions that take text, and whose result does not depend on a deterministic
/// collation. The parser gives every function that takes text a collation, whether it is used or not.
#[rustfmt::skip]
const IGNORE_COLLATION: [Oid; 55] = [
    // = and <> for name, text and char(n); LIKE and NOT LIKE; starts_with
    62, 67, 157, 1048, 1053, 850, 851, 3696,
    // casts among the text types
    401, 406, 408, 668, 669, 1401,
    // length, char_length, octet_length, md5, hashtext
    1317, 1318, 1372, 1381, 1374, 1375, 2311, 400,
    // ||, substr, substring by position, left, right, reverse, replace, split_part
    1258, 2003, 2004, 877, 883, 936, 937, 3060, 3061, 3062, 2087, 2088,
    // btrim, ltrim, rtrim
    884, 885, 875, 881, 876, 882,
    // ->, ->>, #>, #>> and ? for json and jsonb
    3478, 3214, 3947, 3948, 3217, 3940, 3953, 4047,
    // date_trunc, date_part, extract and AT TIME ZONE for the immutable cases
    2020, 1384, 2021, 6199, 6202, 1159, 2069,
];

/// The built-in functions that use the database's default collation, whatever their arguments have.
#[rustfmt::skip]
const USE_DEFAULT_COLLATION: [Oid; 17] = [
    // to_tsvector, jsonb_to_tsvector, json_to_tsvector
    3745, 4211, 4212, 4214, 4216,
    // <, >, <=, >= and jsonb_cmp for jsonb
    4039, 4040, 4041, 4042, 4044,
    // the functions of jsonpath, which has regular expressions
    4005, 4006, 4007, 4008, 4009, 4010, 4011,
];

/// The built-in functions that compare the parts of arrays, records, ranges and multiranges.
#[rustfmt::skip]
const COMPARE_PARTS: [RangeInclusive<Oid>; 11] = [
    382..=382, 391..=393, 396..=396, 515..=516, 6388..=6390,
    2981..=2987,
    3855..=3874, 4057..=4057,
    4244..=4277, 4298..=4298, 4541..=4542,
];

/// How a node of an expression uses a collation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    /// It depends on this collation only if that is nondeterministic.
    Equality(Oid),
    /// It may sort text by this collation, or classify characters.
    Any(Oid),
    /// It may use the default collation.
    Default,
    /// It may compare values of this type, and so any text that is in them.
    Parts(Oid),
    /// It calls a function of a user or an extension, which may use any collation.
    UserFunction,
}

/// Returns a tree without its positions in the source text, so that equal expressions have equal
/// bytes. The result is empty for NULL, and `None` if the value is in a TOAST table.
pub(super) fn without_locations(value: Option<Value<'_>>) -> Option<Box<[u8]>> {
    let Some(value) = value else { return Some(Box::default()) };
    let text = value.decompressed()?;
    let (mut tree, mut words) = (Vec::new(), text.split(|&byte| byte == b' '));
    while let Some(word) = words.next() {
        tree.extend(word);
        if [&b":location"[..], b":list_start", b":list_end"].contains(&word) {
            let number = words.next().unwrap_or_default().iter();
            tree.extend(number.skip_while(|&&byte| byte == b'-' || byte.is_ascii_digit()));
        }
        tree.push(b' ');
    }
    Some(tree.into())
}

/// Lists how the functions and operators of a tree use collations.
pub(super) fn collation_uses(tree: &[u8]) -> Vec<Use> {
    let (text, mut uses) = (String::from_utf8_lossy(tree), Vec::new());
    let (mut types, mut compares_parts) = (Vec::new(), false);
    // A node names its function and its collation before its arguments.
    for node in text.split('{') {
        let numbers = |fields: &'static [&str]| {
            let values =
                fields.iter().filter_map(move |field| node.split_once(field)?.1.split(':').next());
            let words = values.flat_map(|value| value.split([' ', ')']));
            words.filter_map(|it| it.parse::<Oid>().ok()).filter(|&oid| oid != 0)
        };
        let function = numbers(&[":funcid ", ":opfuncid "]).next().unwrap_or(0);
        let how = if IGNORE_COLLATION.contains(&function) { Use::Equality } else { Use::Any };
        uses.extend(numbers(&[":inputcollid ", ":inputcollids "]).map(how));
        uses.extend(USE_DEFAULT_COLLATION.contains(&function).then_some(Use::Default));
        uses.extend((function >= FIRST_USER_OID).then_some(Use::UserFunction));
        types.extend(numbers(&[
            ":vartype ",
            ":consttype ",
            ":row_typeid ",
            ":funcresulttype ",
            ":resulttype ",
        ]));
        compares_parts |= COMPARE_PARTS.iter().any(|it| it.contains(&function))
            || ["MINMAXEXPR", "ROWCOMPAREEXPR"].iter().any(|kind| node.starts_with(kind));
    }
    uses.extend(types.into_iter().filter(|_| compares_parts).map(Use::Parts));
    uses
}
