bases: [onetrans]
variants:
  spect: {spect: true}
  attgate: {attgate: true}
  rope: {rope: true}
  qknorm: {qknorm: true}
  gnorm: {gnorm: true}
  attres: {attres: true}
  tau: {tau: true}
