from unittest import TestCase

from lookaside.django.sql import Kind, classify


def summary(sql):
    """Such as `a:id=0,1 b`, or `?` for unknown tables, or the statement's kind."""
    statement = classify(sql)
    if statement.kind is not Kind.READ:
        return statement.kind.name
    if statement.reads is None:
        return "?"
    return " ".join(
        read.table + "".join(f":{name}={','.join(map(str, at))}" for name, at in read.filters)
        for read in statement.reads
    )


class SqlTest(TestCase):
    def check(self, cases):
        for sql, expected in cases.items():
            self.assertEqual(summary(sql), expected, sql[:200] if isinstance(sql, str) else sql)

    def test_every_table_is_found(self):
        self.check(
            {
                "SELECT 1": "",
                "SELECT x * 100. FROM a": "a",
                '/* a */ select * from A, "B" x, `c` AS y;': "a B c",
                "SELECT * FROM a LEFT JOIN b ON (a.x = b.order), c ORDER BY 1, 2": "a b c",
                "SELECT (SELECT MAX(x) FROM b) FROM a WHERE EXISTS(SELECT 1 FROM c)": "b a c",
                "SELECT COUNT(*) FROM (SELECT x, y FROM a) subquery, b": "a b",
                "(SELECT x FROM a) UNION ALL (SELECT x FROM b)": "a b",
                "SELECT EXTRACT(YEAR FROM d), x IS DISTINCT FROM y, ' FROM b' FROM a": "a",
                "SELECT * FROM a JOIN b ON a.where = 1, c": "a b c",
            }
        )

    def test_what_is_not_understood_may_read_or_write_anything(self):
        self.check(
            {
                "SELECT * FROM other.a": "?",
                "SELECT * FROM (a JOIN b ON true)": "?",
                "SELECT * FROM upper('a')": "?",
                "SELECT * FROM": "?",
                "SELECT total(1)": "WRITE",
                'SELECT "count"(1)': "WRITE",
                "SELECT mine.count(1)": "WRITE",
                "SELECT * INTO b FROM a": "WRITE",
                "SELECT 1 WHERE 1 IN (TABLE a)": "WRITE",
                "WITH b AS (SELECT 1) SELECT * FROM b": "WRITE",
                "SELECT 1; DELETE FROM a": "WRITE",
                "SELECT 1 /*! FROM a */": "WRITE",
                "SELECT 1 -- '\nFROM a -- '": "WRITE",
                "SELECT $$'$$ FROM a WHERE $$'$$": "WRITE",
                "SELECT '\\'' FROM a WHERE '\\''": "WRITE",
                "SELECT (1": "WRITE",
                "SELECT 1)": "WRITE",
                "SELECT " + "(" * 5000 + ")" * 5000: "WRITE",
                "SELECT " + "/* " * 100_000: "WRITE",
                "": "WRITE",
                b"SELECT 1": "WRITE",
            }
        )

    def test_only_a_condition_that_every_row_meets_narrows_a_table(self):
        self.check(
            {
                'SELECT %s FROM "a" WHERE "a"."id" = %s LIMIT 21': "a:id=1",
                "SELECT * FROM a WHERE (a.x > %s AND (a.b IN (%s, %s))) ORDER BY 1": "a:b=1,2",
                "SELECT * FROM a INNER JOIN b ON (a.b = b.id) WHERE b.id = %s": "a b:id=0",
                "SELECT * FROM a WHERE a.id = %s AND (a.x = %s OR a.y = %s)": "a:id=0",
                "SELECT * FROM a WHERE a.id = %s AND a.x OR a.y": "a",
                "SELECT * FROM a WHERE NOT (a.id = %s)": "a",
                "SELECT * FROM a WHERE NOT a.id = %s": "a",
                "SELECT * FROM a WHERE a.id = %s + 1": "a",
                "SELECT * FROM a WHERE a.id >= %s": "a",
                "SELECT * FROM a WHERE a.id IN (%s, a.x)": "a",
                "SELECT * FROM a WHERE a.x BETWEEN 1 AND a.id = %s": "a",
                "SELECT * FROM a WHERE (a.id = %s) IS FALSE": "a",
                "SELECT * FROM a JOIN a t ON (a.up = t.id) WHERE a.id = %s": "a",
                "SELECT (SELECT COUNT(*) FROM a) FROM a WHERE a.id = %s": "a",
                "SELECT * FROM a b JOIN b a ON true WHERE a.id = %s": "a b",
                "SELECT 1 FROM b UNION SELECT 1 FROM a WHERE a.id = %s": "b a",
                "SELECT * FROM a LEFT JOIN b ON (b.id = %s)": "a b",
            }
        )

    def test_other_statements_are_told_apart(self):
        self.check(
            {
                'UPDATE "a" SET x = 1': "WRITE",
                "SET statement_timeout = 1": "SETTING",
                "SET x = 1; DELETE FROM a": "WRITE",
                "SET STATEMENT x = 1 FOR DELETE FROM a": "WRITE",
                "SET search_path = tenant": "REDIRECTION",
                "SET TRANSACTION READ ONLY": "SET_TRANSACTION",
                'RELEASE SAVEPOINT "s1"': "SAVEPOINT",
                'ROLLBACK TO SAVEPOINT "s1"': "ROLLBACK_TO_SAVEPOINT",
                "start transaction": "BEGIN",
            }
        )
