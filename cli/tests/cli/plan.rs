use serde_json::{Value, json};

use crate::{run, run_with_input};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn growing_shows_shares_flows_and_hit_rate() {
    let text = run("plan --from a,b,c --to a,b,c,d").success();
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let lines: Vec<_> = text.lines().map(words).collect();
    for start in ["d:11211 - 2", "a:11211 d:11211 8.", "Hit rate to expect: 7"] {
        assert!(
            lines.iter().any(|line| line.starts_with(start)),
            "{start}\n{text}"
        );
    }
    assert!(text.contains('█') && !text.contains('\x1b'));
}

#[test]
fn a_change_of_scheme_moves_keys_between_the_same_servers() {
    let text = run("plan --from a,b,c,d --scheme ketama --to-scheme ring --json").success();
    let plan: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(
        [&plan["from"]["scheme"], &plan["to"]["scheme"]],
        ["ketama", "ring"]
    );
    assert!((number(&plan["moved"]) - 0.75).abs() < 0.02);
    assert_eq!(number(&plan["ideal_moved"]), 0.0);
    assert_eq!(plan["flows"].as_array().unwrap().len(), 12);
}

#[test]
fn real_keys_are_counted() {
    let plan = "plan --from a=h1,b=h2 --scheme ranges:0-2=a,3-=b --to-scheme ranges:0-1=a,2-=b";
    run(plan).assert_fails(2, "--keys FILE is needed");
    let with_keys = format!("{plan} --keys - --json");
    run(&with_keys).assert_fails(2, "no keys");

    let text = run_with_input(&with_keys, "u1\r\nu2\r\nu3\r\nu4\r\n").success();
    let plan: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(plan["keys"], 4);
    assert_eq!(plan["hit_rate"], 0.75);
    assert_eq!(
        plan["flows"],
        json!([{"from": "a", "to": "b", "fraction": 0.25}])
    );
}

#[test]
fn tolerance_decides_the_exit_code() {
    let plan = "plan --from a=h1,b=h2 --scheme ranges:0-2=a,3-=b --keys - --tolerance";
    let check = |tolerance| run_with_input(&format!("{plan} {tolerance}"), "0\n1\n2\n3\n");
    check("50%").success();
    check("0.49").assert_fails(1, "a is 50.00% above");
    check("0.49").assert_fails(1, "b is 50.00% below");
    assert!(
        check("1% --json")
            .stdout
            .contains("\"within_tolerance\": false")
    );
    check("5").assert_fails(2, "such as 5%");
}

#[test]
fn an_error_says_which_list_is_wrong() {
    run("plan --from a --to a,a").assert_fails(2, "--to: server \"a:11211\": duplicate");
}
