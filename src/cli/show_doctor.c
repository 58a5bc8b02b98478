/* The report of doctor, for people: the models, the findings with the worst first, the verdict. */
#include "cli.h"

#include <string.h>

static void show_model(json_object *model)
{
    const char *kind =
        text_of(model, member(model, "architecture") ? "architecture" : "model_type");
    print_safely(stdout, text_of(model, "path"));
    printf(": %s", text_of(model, "layout"));
    if (*kind) {
        fputs(", ", stdout);
        print_safely(stdout, kind);
    }
    if (member(model, "parameters"))
        printf(", %s parameters", count_text(count_of(model, "parameters")).text);
    puts(json_object_get_boolean(member(model, "opens")) ? "" : ", does not open");
}

static size_t show_findings(json_object *findings, tsr_severity severity, const char *name)
{
    size_t count = 0;
    for (size_t i = 0; i < length_of(findings); i++) {
        json_object *f = json_object_array_get_idx(findings, i);
        if (strcmp(text_of(f, "severity"), name) != 0)
            continue;
        print_finding(stdout, &(tsr_finding){severity, text_of(f, "code"), text_of(f, "path"),
                                             text_of(f, "message"), text_of(f, "fix")});
        count++;
    }
    return count;
}

void show_doctor(json_object *report)
{
    json_object *models = member(report, "models"), *findings = member(report, "findings");
    for (size_t i = 0; i < length_of(models); i++)
        show_model(json_object_array_get_idx(models, i));
    if (length_of(models) && length_of(findings))
        putchar('\n');
    size_t errors = show_findings(findings, TSR_ERROR, "error"),
           warnings = show_findings(findings, TSR_WARNING, "warning");
    show_findings(findings, TSR_NOTE, "note");
    if (length_of(findings))
        putchar('\n');

    if (errors || warnings)
        printf("%zu error%s, %zu warning%s", errors, errors == 1 ? "" : "s", warnings,
               warnings == 1 ? "" : "s");
    else
        fputs("nothing wrong", stdout);
    if (member(report, "bytes_read"))
        printf(" in %s\n", size_text(count_of(report, "bytes_read")).text);
    else
        puts(errors ? "" : " in the headers; --deep also checks checksums and values");
}
